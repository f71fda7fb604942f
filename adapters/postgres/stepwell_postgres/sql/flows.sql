-- The documents of flows, by fingerprint.

create function register_flow(
    p_fingerprint text, p_name text, p_document json, p_settings json, p_serving boolean
) returns void language plpgsql set search_path from current as $$
begin
    insert into flows (fingerprint, name, document, settings)
    values (p_fingerprint, p_name, p_document, p_settings)
    on conflict do nothing;
    if p_serving then
        update flows set name = p_name, settings = p_settings, served_at = clock_timestamp()
        where fingerprint = p_fingerprint;
    end if;
end $$;

create function read_flow(p_fingerprint text) returns table (document text, settings text)
language plpgsql stable set search_path from current as $$
begin
    return query
    select f.document::text, f.settings::text from flows f where f.fingerprint = p_fingerprint;
end $$;

-- Latest last. With `p_live`, those that live workers hold; otherwise only the latest.
create function list_flows(p_name text, p_live boolean)
returns table (fingerprint text, served_at bigint)
language plpgsql stable set search_path from current as $$
begin
    return query
    select latest.fingerprint, micros(latest.served_at) from (
        select * from flows f
        where f.name = p_name and (not p_live or exists (
            select from workers w
            where w.expires_at > clock_timestamp() and f.fingerprint = any (w.fingerprints)
        ))
        order by f.served_at desc nulls last, f.created_at desc
        limit case when not p_live then 1 end
    ) latest order by latest.served_at;
end $$;
