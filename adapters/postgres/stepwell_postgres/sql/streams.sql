-- Named streams, the streams of runs, and their consumers.

-- Publishers share this advisory lock, so that a stream closes only after they have committed.
create function stream_lock(p_scope text, p_stream text) returns bigint language sql stable
return hashtextextended(p_scope || E'\n' || p_stream, 'streams'::regclass::oid::bigint);

-- Why a moment cannot publish to these streams, if it cannot. Otherwise they stay open to its commit.
create function stream_fence(p_scope text, p_streams text[]) returns text language plpgsql as $$
declare
    v_stream text;
begin
    foreach v_stream in array p_streams loop
        if not pg_try_advisory_xact_lock_shared(stream_lock(p_scope, v_stream)) then
            return 'busy';
        elsif exists (select from streams where (scope, name) = (p_scope, v_stream) and closed) then
            return E'stream_closed\n' || v_stream;
        end if;
    end loop;
    return null;
end $$;

-- Returns the entries that were not added, and why. A publisher waits for no other:
-- its items wait in `stream_queue`, and get their offsets once they have committed.
create function publish_items(p_epoch uuid, p_scope text, p_batch json, p_values text)
returns table (entry bigint, receipt text)
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_item record;
begin
    perform enter_scope(p_epoch, p_scope, true);
    for v_item in
        select b.*, E'\n' || b.stream as key
        from rows from (
            json_to_recordset(p_batch) as (stream text, id text, token bigint),
            string_to_table(p_values, E'\n')
        ) with ordinality as b (stream, id, token, value, n)
    loop
        perform pg_advisory_xact_lock_shared(stream_lock(p_scope, v_item.stream));
        if not exists (
            select from streams where (scope, name) = (p_scope, v_item.stream) and closed
        ) then
            insert into receipts values (p_scope, v_item.key, v_item.id, v_item.token, '', now())
            on conflict do nothing;
            if found then
                insert into stream_queue (scope, stream, at, value)
                values (p_scope, v_item.stream, clock_timestamp(), v_item.value::json);
                continue;
            end if;
        end if;
        entry := v_item.n;
        select case when r.token = v_item.token then 'accepted' else 'duplicate' end into receipt
        from receipts r where (r.scope, r.run_id, r.id) = (p_scope, v_item.key, v_item.id);
        receipt := coalesce(receipt, 'terminal');
        return next;
    end loop;
end $$;

-- Gives offsets to some committed items. Readers call it, one at a time under the stream's lock.
create function number_items(p_epoch uuid, p_scope text, p_stream text) returns void
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_head bigint;
    v_count bigint;
begin
    perform enter_scope(p_epoch, p_scope, false);
    insert into streams (scope, name) values (p_scope, p_stream) on conflict do nothing;
    select head into v_head from streams where (scope, name) = (p_scope, p_stream)
    for no key update;
    with taken as (
        delete from stream_queue where ctid = any (array(
            select ctid from stream_queue where (scope, stream) = (p_scope, p_stream)
            order by number limit 2000
        ))
        returning number, at, value
    )
    insert into stream_items
    select p_scope, p_stream, v_head + row_number() over (order by number), at,
        octet_length(value::text), value
    from taken;
    get diagnostics v_count = row_count;
    update streams set head = v_head + v_count
    where (scope, name) = (p_scope, p_stream) and v_count > 0;
end $$;

-- Where a stream stands. A name that starts with ~ is the stream of the run with the rest as its
-- id. It is inlined into its callers.
create function stream_state(p_scope text, p_stream text)
returns table (head bigint, closed boolean, queued boolean) language sql stable as $$
    select coalesce(r.emitted, s.head, 0), coalesce(r.ended, s.closed, starts_with(p_stream, '~')),
        exists (select from stream_queue where (scope, stream) = (p_scope, p_stream) offset 0)
    from (select) one
    left join lateral (
        select emitted, ended_at is not null as ended from runs
        where starts_with(p_stream, '~') and (scope, id) = (p_scope, substr(p_stream, 2)) offset 0
    ) r on true
    left join lateral (
        select * from streams where (scope, name) = (p_scope, p_stream) offset 0
    ) s on true
$$;

-- The stream's state on every row, and on each an item, if there is any.
create function read_items(
    p_epoch uuid, p_scope text, p_stream text, p_after bigint, p_limit integer, p_bytes bigint
) returns table (
    head bigint, closed boolean, queued boolean, timeline integer, number bigint, at bigint, value text
)
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform enter_scope(p_epoch, p_scope, false);
    return query
    select s.*, (select server_timeline()), i.number, micros(i.at), i.value::text
    from (select * from stream_state(p_scope, p_stream) offset 0) s
    left join (
        select *, sum(size) over (order by page.number) - size as before from (
            select * from stream_items t
            where (t.scope, t.stream) = (p_scope, p_stream) and t.number > p_after
            order by t.number limit p_limit
        ) page
    ) i on i.before < p_bytes
    order by i.number;
end $$;

create function close_stream(p_epoch uuid, p_scope text, p_stream text) returns void
language plpgsql set search_path from current as $$
begin
    perform enter_scope(p_epoch, p_scope, true);
    perform pg_advisory_xact_lock(stream_lock(p_scope, p_stream));
    insert into streams (scope, name, closed) values (p_scope, p_stream, true)
    on conflict (scope, name) do update set closed = true;
end $$;

-- Returns a consumer's position, if it has one. From now on pruning keeps what it has yet to ack.
create function join_stream(p_epoch uuid, p_scope text, p_stream text, p_consumer text)
returns bigint language plpgsql set search_path from current set jit = off
set enable_seqscan = off as $$
declare
    v_number bigint;
begin
    perform enter_scope(p_epoch, p_scope, false);
    select number into v_number from stream_consumers
    where (scope, stream, name) = (p_scope, p_stream, p_consumer);
    if not found then
        insert into stream_consumers values (p_scope, p_stream, p_consumer, 0, 0) on conflict do nothing;
    end if;
    return nullif(v_number, 0);
end $$;

-- `moved` if this caller has moved the position, now or before a lost reply, and `passed` if it was
-- there or further already. It does nothing if the position is `short` of `p_base`, or if the item,
-- which was stored at `p_at`, is `lost` to a failover.
create function ack_item(
    p_epoch uuid, p_scope text, p_stream text, p_consumer text, p_number bigint, p_at bigint,
    p_base bigint, p_token bigint
) returns text language plpgsql set search_path from current set jit = off
set enable_seqscan = off as $$
begin
    perform enter_scope(p_epoch, p_scope, true);
    if exists (
        select from stream_items
        where (scope, stream, number) = (p_scope, p_stream, p_number) and micros(at) <> p_at
    ) or current_setting('transaction_isolation') = 'read committed'
        and p_number > (select head from stream_state(p_scope, p_stream))
    then
        return 'lost';
    elsif p_base > coalesce((
        select number from stream_consumers
        where (scope, stream, name) = (p_scope, p_stream, p_consumer)
    ), 0) then
        return 'short';
    end if;
    insert into stream_consumers as c values (p_scope, p_stream, p_consumer, p_number, p_token)
    on conflict (scope, stream, name) do update set number = p_number, token = p_token
    where c.number < p_number or c.token = p_token;
    return case when found then 'moved' else 'passed' end;
end $$;

create function forget_consumer(p_epoch uuid, p_scope text, p_stream text, p_consumer text)
returns void language plpgsql set search_path from current as $$
begin
    perform enter_scope(p_epoch, p_scope, true);
    delete from stream_consumers where (scope, stream, name) = (p_scope, p_stream, p_consumer);
end $$;
