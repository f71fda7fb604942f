-- The documents of flows, by fingerprint.

create function pinned_scope() returns text language sql stable as $$
    select scope from grants where role = current_user
$$;

create function register_flow(
    p_fingerprint text, p_name text, p_document json, p_settings json, p_version text,
    p_upgraded json, p_serving boolean
) returns void language plpgsql set search_path from current as $$
declare
    v_pin text := pinned_scope();
    v_upgraded text[] := array(select json_array_elements_text(p_upgraded));
begin
    perform commit_durably();
    insert into flows (fingerprint, name, document, settings, scope, version, upgraded)
    values (p_fingerprint, p_name, p_document, p_settings, v_pin, p_version, v_upgraded)
    on conflict do nothing;
    -- What a pinned role has stored gives way to what any other stores.
    if p_serving or (v_pin is null and not found) then
        update flows set name = p_name, settings = p_settings, scope = null, version = p_version,
            upgraded = array(select unnest(v_upgraded) union select unnest(upgraded) where scope is null),
            created_at = case when scope is null then created_at else clock_timestamp() end,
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

-- The versions of a flow, as the store first saw them. See `Lineage`.
create function read_versions(p_name text) returns json
language plpgsql stable set search_path from current as $$
begin
    return coalesce(json_agg(
        json_build_array(fingerprint, version, upgraded, scope is null) order by created_at, fingerprint
    ), '[]') from flows where name = p_name;
end $$;
