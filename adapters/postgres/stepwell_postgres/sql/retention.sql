-- Pruning and compaction. Each call is one small transaction that leaves every run whole, so the
-- work can stop anywhere, and several callers can do it at once. With `p_dry` they only count.

create function is_lengthy(p_moments bigint) returns boolean language sql immutable
return p_moments >= 100;

-- How far a scope's feed has lost moments is kept as the head of a stream that none can name.
create function mark_feed_pruned(p_scope text, p_position bigint) returns void
language plpgsql set search_path from current as $$
begin
    insert into streams as s (scope, name, head) values (p_scope, E'\nfeed', p_position)
    on conflict (scope, name) do update set head = p_position where s.head < p_position;
end $$;

-- Deletes runs that have ended, with all that is theirs.
create function delete_runs(p_scope text, p_ids text[]) returns void
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_custom_plan as $$
declare
    v_table text;
    v_position bigint;
begin
    with gone as (
        delete from runs where ctid = any (array(
            select r.ctid from unnest(p_ids) i, lateral (
                select ctid from runs where (scope, id) = (p_scope, i) offset 0
            ) r
        )) and ended_at is not null
        returning id, created_at, labels, position
    ), unlabelled as (
        delete from labels where ctid = any (array(
            select l.ctid from gone g, jsonb_each_text(g.labels), lateral (
                select ctid from labels where (scope, digest, created_at, run_id)
                    = (p_scope, label_digest(key, value), g.created_at, g.id)
                offset 0
            ) l
        ))
    )
    select array_agg(id), max(position) into p_ids, v_position from gone;
    if p_ids is null then
        return;
    end if;
    foreach v_table in array
        array['moments', 'snapshots', 'inbox', 'receipts', 'evidence', 'stream_items']
    loop
        execute format($sql$
            delete from %1$I where ctid = any (array(
                select t.ctid from unnest($2) i, lateral (
                    select ctid from %1$I where scope = $1 and %2$s offset 0
                ) t
            ))
        $sql$, v_table, case v_table when 'stream_items' then $sql$stream = '~' || i$sql$ else 'run_id = i' end)
        using p_scope, p_ids;
    end loop;
    perform mark_feed_pruned(p_scope, v_position);
end $$;

-- Removes families whose root ended before `p_before`, after a place in the order of their ends.
-- A root goes last: `halfway` is the scope and id of one that has lost only some descendants.
create function prune_runs(
    p_epoch uuid, p_scope text, p_before bigint, p_dry boolean,
    inout last_end bigint, inout last_scope text, inout last_id text, inout halfway text,
    out runs bigint, out moments bigint, out more boolean
) language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set enable_sort = off set plan_cache_mode = force_generic_plan as $$
declare
    v_most constant integer := 500;
    v_root record;
    v_family record;
    v_whole boolean;
    v_scopes text[] := '{}';
    v_ids text[] := '{}';
begin
    perform check_epoch(p_epoch);
    runs := 0;
    moments := 0;
    more := false;
    for v_root in
        select r.scope, r.id, r.ended_at, r.revision - r.compacted as kept from runs r
        where r.root is null and r.ended_at < instant(p_before)
            and (r.ended_at, r.scope, r.id) > (instant(last_end), last_scope, last_id)
        order by r.ended_at, r.scope, r.id limit v_most
    loop
        more := true;
        exit when runs >= v_most or moments >= 20 * v_most;
        if v_root.scope = coalesce(p_scope, v_root.scope) then
            -- The lock keeps `retry` out.
            perform from runs r
            where not p_dry and (r.scope, r.id) = (v_root.scope, v_root.id)
                and r.ended_at - v_root.ended_at = '0'
            for update skip locked;
            if (found or p_dry) and (halfway = concat(v_root.scope, E'\n', v_root.id) or not exists (
                select from runs r where (r.scope, r.root) = (v_root.scope, v_root.id) and r.ended_at is null
            )) then
                select count(*), coalesce(sum(kept), 0) as kept,
                    array_agg(id) filter (where not p_dry) as ids
                into v_family from (
                    select r.id, r.revision - r.compacted as kept from runs r
                    where (r.scope, r.root) = (v_root.scope, v_root.id)
                        and r.ended_at is not null
                    limit case when not p_dry then v_most end
                ) family;
                v_whole := p_dry or v_family.count < v_most;
                halfway := case when not v_whole then concat(v_root.scope, E'\n', v_root.id) end;
                v_ids := v_ids || v_family.ids || case when v_whole then array[v_root.id] end;
                v_scopes := v_scopes
                    || array_fill(v_root.scope, array[cardinality(v_ids) - cardinality(v_scopes)]);
                runs := runs + v_family.count + v_whole::integer;
                moments := moments + v_family.kept + v_whole::integer * v_root.kept;
                exit when not v_whole;
            end if;
        end if;
        last_end := micros(v_root.ended_at);
        last_scope := v_root.scope;
        last_id := v_root.id;
    end loop;
    perform delete_runs(scope, ids) from (
        select scope, array_agg(id) as ids from unnest(v_scopes, v_ids) doomed (scope, id)
        where not p_dry group by scope order by scope
    ) by_scope;
end $$;

-- Deletes some of a stream's first items: those before `p_before`, and up to the offset `p_last`.
create function trim_stream(p_scope text, p_stream text, p_before bigint, p_last bigint, p_dry boolean)
returns bigint language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_item record;
    v_rows tid[] := '{}';
    v_count bigint := 0;
begin
    -- Times need not rise with offsets, and the items that stay must have no gaps.
    for v_item in
        select ctid as row, at from stream_items
        where (scope, stream) = (p_scope, p_stream) and number <= p_last
        order by number limit case when not p_dry then 2000 end
    loop
        exit when v_item.at >= instant(p_before);
        v_count := v_count + 1;
        if not p_dry then
            v_rows := v_rows || v_item.row;
        end if;
    end loop;
    if not p_dry then
        delete from stream_items where ctid = any (v_rows);
        get diagnostics v_count = row_count;
    end if;
    return v_count;
end $$;

-- Returns whether it deleted any. An id outlasts every repeat of a lost request.
create function expire_receipts(p_scope text, p_key text, p_before bigint) returns boolean
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    delete from receipts where ctid = any (array(
        select ctid from receipts where (scope, run_id) = (p_scope, p_key)
            and at < least(instant(p_before), now() - interval '1 hour')
        limit 5000
    ));
    return found;
end $$;

-- Trims the named streams after a key. It keeps what a consumer has yet to ack.
create function prune_items(
    p_epoch uuid, p_scope text, p_before bigint, p_dry boolean,
    inout last_scope text, inout last_name text, out items bigint, out more boolean
) language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_next record;
    v_acked bigint;
    v_trimmed bigint;
    v_unnumbered bigint;
begin
    perform check_epoch(p_epoch);
    items := 0;
    for v_turn in 1..100 loop
        -- One that nobody has read has only a queue.
        select * into v_next from (
            (select scope, name from streams where (scope, name) > (last_scope, last_name)
            order by scope, name limit 1)
            union all
            (select scope, stream from stream_queue where (scope, stream) > (last_scope, last_name)
            order by scope, stream limit 1)
        ) next order by scope, name limit 1;
        more := found and v_next.scope = coalesce(p_scope, v_next.scope);
        exit when not more;
        select min(number) into v_acked from stream_consumers
        where (scope, stream) = (v_next.scope, v_next.name);
        select count(*) into v_unnumbered from (
            select at from stream_queue
            where v_acked is null and (scope, stream) = (v_next.scope, v_next.name)
            order by number limit case when not p_dry then 1 end
        ) queue where at < instant(p_before);
        if v_unnumbered > 0 and not p_dry then
            perform number_items(p_epoch, v_next.scope, v_next.name);
        end if;
        v_trimmed := trim_stream(
            v_next.scope, v_next.name, p_before, coalesce(v_acked, 9223372036854775807), p_dry
        );
        items := items + v_trimmed + case when p_dry then v_unnumbered else 0 end;
        -- After any work it comes back to the same stream, in a new transaction.
        exit when not p_dry and (
            expire_receipts(v_next.scope, E'\n' || v_next.name, p_before)
            or v_trimmed + v_unnumbered > 0
        );
        last_scope := v_next.scope;
        last_name := v_next.name;
    end loop;
end $$;

-- The next unfinished runs with long histories, each with its last revision before `p_before`.
create function read_lengthy(
    p_epoch uuid, p_scope text, p_before bigint, p_last_scope text, p_last_id text
) returns table (scope text, id text, created_at bigint, compacted bigint, revision bigint)
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform check_epoch(p_epoch);
    return query
    select r.scope, r.id, micros(r.created_at), r.compacted, (
        select m.revision from moments m
        where (m.scope, m.run_id) = (r.scope, r.id) and m.at < instant(p_before)
        order by m.revision desc limit 1
    ) from (
        select * from runs r where r.lengthy and (r.scope, r.id) > (p_last_scope, p_last_id)
        order by r.scope, r.id limit 100
    ) r where r.scope = coalesce(p_scope, r.scope);
end $$;

-- Puts the baseline in place of the moment at `p_revision`, and deletes some of those between it
-- and the first, which is kept to know a repeated start. The latest go first, so that at any time
-- the history is a true beginning and then the baseline. Returns how many.
create function compact_run(
    p_epoch uuid, p_scope text, p_run text, p_created bigint, p_revision bigint, p_format integer,
    p_baseline json
) returns bigint language plpgsql set search_path from current set jit = off
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_count bigint;
    v_position bigint;
begin
    perform check_epoch(p_epoch);
    perform from runs where (scope, id) = (p_scope, p_run) and micros(created_at) = p_created
    for key share;
    if not found then
        return 0;
    end if;
    update moments set format = p_format, events = p_baseline
    where p_baseline is not null and (scope, run_id, revision) = (p_scope, p_run, p_revision);
    with gone as (
        delete from moments where ctid = any (array(
            select ctid from moments
            where (scope, run_id) = (p_scope, p_run) and revision between 2 and p_revision - 1
            order by revision desc limit 5000
        ))
        returning position
    )
    select count(*), max(position) into v_count, v_position from gone;
    if v_count > 0 then
        update runs set compacted = compacted + v_count,
            lengthy = is_lengthy(revision - compacted - v_count) and ended_at is null
        where (scope, id) = (p_scope, p_run);
        perform mark_feed_pruned(p_scope, v_position);
    end if;
    return v_count;
end $$;

-- Deletes some of what else a long-lived run gathers: descendants that ended before `p_ended`, and
-- from before `p_before` its own stream and the ids that were made up for its signals.
create function trim_run(
    p_epoch uuid, p_scope text, p_run text, p_before bigint, p_ended bigint, p_dry boolean,
    out runs bigint, out moments bigint, out items bigint, out more boolean
) language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_root text := (select coalesce(r.root, r.id) from runs r where (r.scope, r.id) = (p_scope, p_run));
    v_ids text[];
begin
    perform check_epoch(p_epoch);
    select count(*), coalesce(sum(kept), 0), array_agg(id) filter (where not p_dry)
    into runs, moments, v_ids from (
        select r.id, r.revision - r.compacted as kept from runs r
        where (r.scope, r.root) = (p_scope, v_root)
            and p_run = any (r.ancestors) and r.ended_at < instant(p_ended)
        limit case when not p_dry then 500 end
    ) old;
    items := trim_stream(p_scope, '~' || p_run, p_before, 9223372036854775807, p_dry);
    more := not p_dry and (expire_receipts(p_scope, p_run, p_before) or runs + items > 0);
    if v_ids is not null then
        perform delete_runs(p_scope, v_ids);
    end if;
end $$;
