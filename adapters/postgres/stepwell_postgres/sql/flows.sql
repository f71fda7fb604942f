-- The documents of flows, by fingerprint.

create function pinned_scope() returns text language sql stable as $$
    select scope from grants where role = current_user
$$;

create function register_flow(
    p_fingerprint text, p_name text, p_document json, p_settings json, p_serving boolean
) returns void language plpgsql set search_path from current as $$
declare
    v_pin text := pinned_scope();
begin
    perform commit_durably();
    insert into flows (fingerprint, name, document, settings, scope)
    values (p_fingerprint, p_name, p_document, p_settings, v_pin)
    on conflict do nothing;
    -- What a pinned role has stored gives way to what any other stores.
    if p_serving or (v_pin is null and not found) then
        update flows set name = p_name, settings = p_settings, scope = null,
            served_at = case when p_serving then clock_timestamp() end
        where fingerprint = p_fingerprint and (p_serving or scope is not null);
    end if;
end $$;

create function read_flow(p_fingerprint text) returns table (document text, settings text)
language plpgsql stable set search_path from current as $$
begin
    if pinned_scope() is null then
        return query
        select f.document::text, f.settings::text from flows f where f.fingerprint = p_fingerprint;
    else
        return query
        select f.document::text, f.public_settings from flows f where f.fingerprint = p_fingerprint;
    end if;
end $$;

-- Latest last. With `p_live`, those that live workers hold; otherwise only the latest.
create function list_flows(p_name text, p_live boolean)
returns table (fingerprint text, served_at bigint)
language plpgsql stable set search_path from current as $$
begin
    return query
    select latest.fingerprint, micros(latest.served_at) from (
        select f.fingerprint, f.served_at from flows f
        where f.name = p_name and (f.scope is null or f.scope = pinned_scope()) and (not p_live or exists (
            select from workers w
            where w.expires_at > clock_timestamp() and f.fingerprint = any (w.fingerprints)
        ))
        order by f.served_at desc nulls last, f.created_at desc
        limit case when not p_live then 1 end
    ) latest order by latest.served_at;
end $$;
