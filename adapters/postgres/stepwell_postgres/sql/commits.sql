-- Storing moments, and what goes with them.

-- Stores what committed moments bring about elsewhere: children, messages and stream items.
-- It inherits the settings of `commit_moments`.
create function deliver(
    p_now timestamptz, p_position bigint, p_batch json, p_bodies text, p_void bigint[]
) returns void language plpgsql as $$
begin
    with batch as materialized (
        select * from rows from (
            json_to_recordset(p_batch) as (
                entry bigint, scope text, id text, kind text, flow text, fingerprint text,
                ancestors text[], birth bigint, priority smallint, format smallint, number bigint
            ),
            string_to_table(p_bodies, E'\n')
        ) with ordinality as b (
            entry, scope, id, kind, flow, fingerprint, ancestors, birth, priority, format, number,
            body, n
        )
        where b.entry <> all (p_void)
    ), children as (
        insert into runs (
            scope, id, revision, position, wake_at, created_at, status, flow, fingerprint,
            birth, root, parent, ancestors, queued, priority, bytes
        )
        select scope, id, 1, p_position, p_now, p_now, run_status(null, null, true, false), flow,
            fingerprint, birth, ancestors[1], ancestors[cardinality(ancestors)], ancestors, true,
            coalesce(priority, 0), counted_bytes(octet_length(body))
        from batch where kind is null
    ), logged as (
        insert into moments (scope, run_id, revision, at, token, format, events, position)
        select scope, id, 1, p_now, 0, coalesce(format, 1), body::json, p_position
        from batch where kind is null
    ), published as (
        insert into stream_queue (scope, stream, at, value)
        select scope, id, p_now, body::json from batch where kind = 'item' and number is null
        order by n
    ), emitted as (
        -- The same items come again after a lost reply.
        insert into stream_items
        select scope, id, number, p_now, octet_length(body), body::json
        from batch where number is not null
        on conflict do nothing
    ), receivers as materialized (
        -- Each receiver is woken once, though a parent may get a whole batch of outcomes.
        select b.*, wake_run(b.scope, b.id) as woken
        from (
            select scope, id, array_agg(kind order by n) as kinds, array_agg(body order by n) as bodies
            from batch where kind <> 'item' group by scope, id
        ) b, lateral (
            select from runs where (scope, id) = (b.scope, b.id) and ended_at is null offset 0
        ) unfinished
    )
    insert into inbox (scope, run_id, at, woken, size, kind, content)
    select scope, id, p_now, woken, octet_length(body), kind, body::json
    from receivers, unnest(kinds, bodies) message (kind, body);
end $$;

-- Group commit. Each entry commits whole if its fences hold, or not at all:
--
--   busy              the row is locked, or a client would adopt a run under a live claim
--   claim_lost        the run is another's now, or is gone
--   revision_changed  another moment came first, or this one did and its reply was lost
--   inbox_changed     the inbox has more stops, or more messages up to `horizon`, than it saw
--   history_lost      it has a permit that a failover may have lost: see `permit_fence`
--   stream_closed     it publishes to a closed stream, whose name follows on a second line
--   has_messages      committed, and the inbox is not empty
--
-- Entries that simply committed are left out of the reply. An entry with no events only keeps or
-- gives up its claim. With no `p_lease`, the caller is a client that has locked the run, and any
-- claim stays as it is, but for a lapsed one on a run that it adopts. A batch has one entry a run.
create function commit_moments(
    p_epoch uuid, p_timeline integer, p_lease bigint, p_batch json, p_events text,
    p_deliveries json, p_bodies text
) returns table (entry bigint, verdict text)
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := clock_timestamp();
    v_lease interval := p_lease * interval '1 microsecond';
    v_void bigint[] := '{}';
    v_position bigint;
    v_entry record;
begin
    v_position := check_epoch(p_epoch, pg_current_xact_id(), p_timeline);
    for v_entry in
        with judged as materialized (
            select b.*, r.ctid as row, r.ticketed, facts.*,
                case
                    when b.ending is not null then false
                    when facts.keep then r.queued and p_lease is null
                    else (facts.mail or instant(b.wake) <= v_now) is true
                end as due,
                case
                    when r.ctid is null then case
                        when exists (select from runs where (scope, id) = (b.scope, b.id) offset 0)
                        then 'busy' else 'claim_lost'
                    end
                    when p_lease is not null and r.claim is distinct from b.token then 'claim_lost'
                    when r.revision <> b.revision then 'revision_changed'
                    when p_lease is null and b.fingerprint <> r.fingerprint and r.claim <> 0
                        and r.wake_at > v_now then 'busy'
                    when p_lease is not null and mail.stops > coalesce(b.stops, 0) then 'inbox_changed'
                    when mail.early > b.early then 'inbox_changed'
                    when b.permits is not null or b.streams is not null then coalesce(
                        case when b.streams is not null then stream_fence(b.scope, b.streams) end,
                        case when b.permits is not null
                            then permit_fence(b.scope, b.id, b.permits, v_lease)
                        end
                    )
                end as fence
            from rows from (
                json_to_recordset(p_batch) as (
                    scope text, id text, token bigint, revision bigint, format smallint,
                    unread integer, suspensions text[], asking boolean, fingerprint text,
                    give_up boolean, wake bigint, ending text, outcome text,
                    taken bigint[], stops integer, horizon bigint, early integer, emitted bigint,
                    queues_last boolean, permits text[], streams text[], cleared boolean, bytes bigint
                ),
                string_to_table(p_events, E'\n', '')
            ) with ordinality as b (
                scope, id, token, revision, format, unread, suspensions, asking, fingerprint,
                give_up, wake, ending, outcome, taken, stops, horizon, early, emitted, queues_last,
                permits, streams, cleared, bytes, events, n
            )
            left join lateral (
                select ctid, claim, revision, queued, ticketed, fingerprint, wake_at from runs
                where (scope, id) = (b.scope, b.id) for no key update skip locked
            ) r on true,
            lateral (
                select count(*), count(*) filter (where i.kind = 'stop') as stops,
                    count(*) filter (where i.at <= instant(b.horizon)) as early
                from inbox i where (i.scope, i.run_id) = (b.scope, b.id)
            ) mail,
            lateral (
                select mail.count > coalesce(cardinality(b.taken), 0) as mail,
                    b.ending is null
                        and (b.give_up is null or p_lease is null and r.claim is not null) as keep
            ) facts
        ), moved as (
            -- A row that changed since this statement began is locked but not seen here: `busy`.
            update runs r set
                revision = j.revision + (j.events is not null)::integer,
                position = greatest(r.position, v_position),
                emitted = greatest(r.emitted, j.emitted),
                queued = j.due,
                status = run_status(j.ending, j.suspensions, j.due, j.keep),
                queues_last = j.queues_last is true,
                ticketed = r.ticketed and j.keep,
                lengthy = j.ending is null and is_lengthy(j.revision - r.compacted),
                bytes = coalesce(j.bytes, r.bytes),
                cleared_at = case when j.cleared then v_now when j.permits is null then r.cleared_at end,
                unread = coalesce(j.unread, 0),
                suspensions = j.suspensions,
                asking = j.asking is not null,
                fingerprint = coalesce(j.fingerprint, r.fingerprint),
                examined_by = case
                    when 'definition_mismatch' = any (j.suspensions) then coalesce(r.examined_by, 0)
                end,
                claim = case
                    when not j.keep then null
                    -- No worker has this token, so the next holder still sees a takeover.
                    when p_lease is null and j.fingerprint <> r.fingerprint then 0
                    else r.claim
                end,
                wake_at = case
                    when j.ending is not null then null
                    -- The lease is seldom extended, since a new `wake_at` writes the indexes.
                    when j.keep and r.wake_at < v_now + v_lease * 0.75 then v_now + v_lease
                    when j.keep then r.wake_at
                    when j.due then v_now
                    else instant(j.wake)
                end,
                ended_at = case when j.ending is not null then v_now end,
                outcome = j.outcome::json
            from judged j
            where r.ctid = j.row and j.fence is null
            returning j.n, j.scope, j.id, j.token, j.format, j.events, r.revision, r.position
        ), logged as (
            insert into moments (scope, run_id, revision, at, token, format, events, position)
            select m.scope, m.id, m.revision, v_now, m.token, coalesce(m.format, 1), m.events::json,
                m.position
            from moved m where m.events is not null
        )
        select * from (
            select j.n, j.scope, j.id, j.taken, j.n in (select n from moved) as committed,
                j.fence, j.mail, j.ticketed and not j.keep as leaves
            from judged j
        ) j
        where not j.committed or j.mail or j.taken is not null or j.leaves
    loop
        entry := v_entry.n;
        if not v_entry.committed then
            v_void := v_void || entry;
            verdict := coalesce(v_entry.fence, 'busy');
            return next;
            continue;
        end if;
        if v_entry.taken is not null then
            delete from inbox where ctid = any (array(
                select i.ctid from unnest(v_entry.taken) taken, lateral (
                    select ctid from inbox
                    where (scope, run_id, number) = (v_entry.scope, v_entry.id, taken) offset 0
                ) i
            ));
        end if;
        if v_entry.leaves then
            perform give_back_tickets(v_entry.scope, v_entry.id, '{}');
        end if;
        if v_entry.mail then
            verdict := 'has_messages';
            return next;
        end if;
    end loop;
    if p_deliveries is not null then
        perform deliver(v_now, v_position, p_deliveries, p_bodies, v_void);
    end if;
end $$;

-- Locks a run for a client's command. Returns whether a moment after `p_after` has `p_token`, as
-- it does if the command has committed and its reply was lost. The timeouts free the row if the
-- caller freezes.
create function lock_run(p_epoch uuid, p_scope text, p_run text, p_after bigint, p_token bigint)
returns boolean language plpgsql set search_path from current set jit = off
set enable_seqscan = off as $$
begin
    perform enter_scope(p_epoch, p_scope, true);
    set local idle_in_transaction_session_timeout = '5s';
    set local lock_timeout = '2s';
    perform from runs where (scope, id) = (p_scope, p_run) for no key update;
    return exists (
        select from moments
        where (scope, run_id) = (p_scope, p_run) and revision > p_after and token = p_token
    );
end $$;

-- Deletes the cancels of runs that are being retried, in the transaction that commits the retry.
-- Returns true, and does nothing, if the retry has committed already and its reply was lost.
create function forget_stops(
    p_epoch uuid, p_scope text, p_ids json, p_after bigint, p_token bigint, p_receipt text
) returns boolean language plpgsql set search_path from current set jit = off
set enable_seqscan = off set enable_bitmapscan = off as $$
declare
    v_id text;
begin
    if lock_run(p_epoch, p_scope, p_ids ->> 0, p_after, p_token) then
        return true;
    end if;
    for v_id in select json_array_elements_text(p_ids) loop
        delete from inbox where (scope, run_id) = (p_scope, v_id) and kind = 'stop';
        delete from receipts where (scope, run_id, id) = (p_scope, v_id, p_receipt);
    end loop;
    return false;
end $$;

-- Stores the late result of a once-effect, unless the holder of its permit committed the moment at
-- `p_revision`: then the result counted after all.
create function keep_evidence(
    p_epoch uuid, p_scope text, p_run text, p_visit bigint, p_attempt integer, p_permit bigint,
    p_node text, p_result json, p_revision bigint
) returns void language plpgsql set search_path from current set jit = off
set enable_seqscan = off as $$
begin
    perform check_epoch(p_epoch);
    insert into evidence
    select p_scope, p_run, p_visit, p_attempt, clock_timestamp(), p_node, p_result, p_permit
    where exists (
        -- A later run of the same id has no moment of that holder.
        select from runs where (scope, id) = (p_scope, p_run) and (compacted > 0 or exists (
            select from moments where (scope, run_id, token) = (p_scope, p_run, p_permit)
        ) or exists (select from lost_permits where (scope, run_id) = (p_scope, p_run)))
        for key share
    ) and not exists (
        select from moments
        where (scope, run_id, revision, token) = (p_scope, p_run, p_revision, p_permit)
    ) on conflict do nothing;
end $$;

-- Stores a snapshot only while its run exists. Left behind by pruning, it would pass for the snapshot
-- of a later run with that id.
create function save_snapshot(
    p_epoch uuid, p_timeline integer, p_scope text, p_run text, p_created bigint, p_revision bigint,
    p_format integer, p_snapshot json
) returns void language plpgsql set search_path from current set jit = off
set enable_seqscan = off as $$
begin
    perform check_epoch(p_epoch, null, p_timeline);
    insert into snapshots as s
    select p_scope, p_run, p_revision, p_format, p_snapshot from runs
    where (scope, id) = (p_scope, p_run) and micros(created_at) = p_created for key share
    on conflict (scope, run_id) do update
    set revision = excluded.revision, format = excluded.format, run = excluded.run
    where s.revision < excluded.revision;
end $$;
