-- First moments that clients and schedules store. Those of children are in `deliver`.

-- Returns the first moment of each entry whose id another start has taken.
-- Also returns, negated, the position of each of `p_fingerprints` that is not stored.
create function start_runs(
    p_epoch uuid, p_scope text, p_batch json, p_events text, p_fingerprints text[] default '{}'
)
returns table (entry bigint, at bigint, format smallint, events text)
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set enable_nestloop = off
set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := clock_timestamp();
    v_made bigint;
    v_position bigint;
begin
    v_position := enter_scope(p_epoch, p_scope, true, pg_current_xact_id());
    -- In key order, so that two batches cannot deadlock.
    with batch as materialized (
        select distinct on (b.scope collate "C", b.id collate "C") b.*
        from rows from (
            json_to_recordset(p_batch) as (
                scope text, id text, token bigint, flow text, fingerprint text, format smallint,
                ending text, outcome text, wake bigint, unread integer, asking boolean,
                queues_last boolean, priority smallint, labels jsonb
            ),
            string_to_table(p_events, E'\n')
        ) with ordinality
            as b (
                scope, id, token, flow, fingerprint, format, ending, outcome, wake, unread, asking,
                queues_last, priority, labels, events, n
            )
        order by b.scope collate "C", b.id collate "C", b.n
    ), made as (
        insert into runs (
            scope, id, revision, position, wake_at, queued, created_at, ended_at, status, flow,
            fingerprint, outcome, unread, asking, queues_last, priority, labels, bytes
        )
        select b.scope, b.id, 1, v_position,
            case when b.wake is not null then greatest(instant(b.wake), v_now) end,
            (instant(b.wake) <= v_now) is true, v_now, case when b.ending is not null then v_now end,
            run_status(b.ending, null, instant(b.wake) <= v_now, false),
            b.flow, b.fingerprint, b.outcome::json,
            coalesce(b.unread, 0), b.asking is true, b.queues_last is true, coalesce(b.priority, 0),
            b.labels, counted_bytes(octet_length(b.events))
        from batch b
        on conflict do nothing
        returning runs.scope, runs.id, runs.labels
    ), labelled as (
        insert into labels
        select m.scope, label_digest(key, value), v_now, m.id from made m, jsonb_each_text(m.labels)
        where m.labels is not null
    )
    insert into moments (scope, run_id, revision, at, token, format, events, position)
    select b.scope, b.id, 1, v_now, b.token, coalesce(b.format, 1), b.events::json, v_position
    from batch b join made m on (m.scope, m.id) = (b.scope, b.id);
    get diagnostics v_made = row_count;

    return query
    select -f.n, null::bigint, null::smallint, null::text
    from unnest(p_fingerprints) with ordinality f (fingerprint, n)
    where (select true from flows where fingerprint = f.fingerprint) is null;

    -- A second statement: the first cannot see a start that it had to wait for.
    if v_made < json_array_length(p_batch) then
        return query
        select b.n, micros(m.at), m.format, m.events::text
        from rows from (json_to_recordset(p_batch) as (scope text, id text, token bigint))
            with ordinality as b (scope, id, token, n),
            lateral (
                select * from moments
                where (moments.scope, moments.run_id, moments.revision) = (b.scope, b.id, 1)
                offset 0
            ) m
        where m.token <> b.token;
    end if;
end $$;
