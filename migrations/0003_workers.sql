-- What workers call. See the note on plans and batches in the clients' functions.
--
-- None of these waits for a row: each takes its locks with SKIP LOCKED, so that one run can
-- neither delay the others nor deadlock with them. Each is one autocommit statement with a short
-- reply, so that a frozen worker holds no lock.

-- Wakes the runs whose senders could not.
create function sweep_inbox() returns void
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_run record;
begin
    for v_run in
        select distinct * from (select scope, run_id from inbox where not woken order by at) i
    loop
        if wake_run(v_run.scope, v_run.run_id) then
            -- Not `not woken`, which would let the plan use the index on all unwoken messages.
            update inbox set woken = true
            where (scope, run_id) = (v_run.scope, v_run.run_id) and woken::integer = 0;
        end if;
    end loop;
end $$;

-- When each fingerprint's first run is due. It is inlined into its callers.
create function next_due(p_fingerprints json) returns table (fingerprint text, wake_at timestamptz)
language sql stable as $$
    select f, head.wake_at from json_array_elements_text(p_fingerprints) f, lateral (
        select wake_at from runs where fingerprint = f and wake_at is not null
        order by wake_at limit 1
    ) head
$$;

-- Claims due runs, longest due first. `p_own` are the caller's claims, which it must not take
-- from itself. Returns the time, the runs, and when the next run is due.
create function claim_runs(
    p_epoch uuid, p_fingerprints json, p_token bigint, p_lease bigint, p_limit integer,
    p_own bigint[], p_sweep boolean
) returns json language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz;
    v_next timestamptz;
    v_head record;
    v_rows tid[] := '{}';
    v_runs json;
begin
    perform check_epoch(p_epoch);
    if p_sweep then
        perform sweep_inbox();
    end if;
    v_now := clock_timestamp();
    for v_head in select * from next_due(p_fingerprints) order by wake_at loop
        exit when v_head.wake_at > v_now or cardinality(v_rows) >= p_limit;
        v_rows := v_rows || array(
            select ctid from runs
            where fingerprint = v_head.fingerprint and wake_at <= v_now
                and (claim is null or claim <> all (p_own))
            order by wake_at limit p_limit - cardinality(v_rows)
            for no key update skip locked
        );
    end loop;

    with claimed as (
        update runs set claim = p_token, wake_at = v_now + p_lease * interval '1 microsecond'
        where ctid = any (v_rows)
        returning scope, id, fingerprint
    )
    select coalesce(json_agg(json_build_array(scope, id, fingerprint)), '[]') into v_runs
    from claimed;

    select min(wake_at) into v_next from next_due(p_fingerprints);
    return json_build_array(micros(clock_timestamp()), v_runs, micros(v_next));
end $$;

-- Extends leases. A claim that is locked just now is in neither list.
create function renew_claims(p_epoch uuid, p_lease bigint, p_batch json)
returns table (entry bigint, renewed boolean)
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_rows tid[] := '{}';
    v_row tid;
begin
    perform check_epoch(p_epoch);
    for entry, renewed, v_row in
        select b.n, r.claim is not distinct from b.token, r.ctid
        from rows from (json_to_recordset(p_batch) as (scope text, id text, token bigint))
            with ordinality as b (scope, id, token, n),
            lateral (
                select ctid, claim from runs where (runs.scope, runs.id) = (b.scope, b.id)
                for no key update skip locked
            ) r
    loop
        v_rows := case when renewed then v_rows || v_row else v_rows end;
        return next;
    end loop;
    update runs set wake_at = clock_timestamp() + p_lease * interval '1 microsecond'
    where ctid = any (v_rows);
end $$;

-- Group commit. Each entry commits whole if its fences hold, or not at all:
--
--   busy      the row is locked: send it again
--   claim     the run is another's now, or is gone
--   revision  another moment came first, or this one did and its reply was lost
--   beaten    a message stamped up to `horizon` has arrived, and a timeout must not win over it
--   mail      committed, and there are messages
--
-- Entries that simply committed are left out of the reply. An entry with no events only keeps or
-- gives up its claim. One with no token comes from a caller that has locked the run, and leaves
-- any claim as it is. A batch has one entry a run.
create function commit_moments(
    p_epoch uuid, p_format integer, p_lease bigint, p_batch json, p_events text
) returns table (entry bigint, verdict text)
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := clock_timestamp();
    v_lease interval := p_lease * interval '1 microsecond';
    v_entry record;
begin
    perform check_epoch(p_epoch);
    for v_entry in
        with judged as materialized (
            select b.*, r.ctid as row, mail.at is not null as mail,
                b.release is null or (b.token is null and r.claim is not null) as keep,
                case
                    when r.ctid is null then case
                        when exists (select from runs where (scope, id) = (b.scope, b.id) offset 0)
                        then 'busy' else 'claim'
                    end
                    when b.token is not null and r.claim is distinct from b.token then 'claim'
                    when r.revision <> b.revision then 'revision'
                    when mail.at <= instant(b.horizon) then 'beaten'
                end as fence
            from rows from (
                json_to_recordset(p_batch) as (
                    scope text, id text, token bigint, revision bigint, status text,
                    unread integer, release boolean, wake bigint, ended boolean, outcome text,
                    horizon bigint, taken bigint[]
                ),
                string_to_table(p_events, E'\n', '')
            ) with ordinality as b (
                scope, id, token, revision, status, unread, release, wake, ended, outcome,
                horizon, taken, events, n
            )
            left join lateral (
                select ctid, claim, revision from runs where (scope, id) = (b.scope, b.id)
                for no key update skip locked
            ) r on true
            left join lateral (
                select min(i.at) as at from inbox i
                where (i.scope, i.run_id) = (b.scope, b.id)
                    and (b.taken is null or i.number not in (select unnest(b.taken)))
            ) mail on true
        ), moved as (
            -- A row that changed since this statement began is locked but not seen here: `busy`.
            update runs r set
                revision = j.revision + (j.events is not null)::integer,
                status = coalesce(j.status, 'ready'),
                unread = coalesce(j.unread, 0),
                claim = case when j.keep and j.ended is null then r.claim end,
                wake_at = case
                    when j.ended then null
                    -- Seldom, since a change of `wake_at` also writes the indexes.
                    when j.keep and r.wake_at < v_now + v_lease * 0.75 then v_now + v_lease
                    when j.keep then r.wake_at
                    when j.mail or instant(j.wake) <= v_now then v_now
                    else instant(j.wake)
                end,
                ended_at = case when j.ended then v_now end,
                outcome = j.outcome::json
            from judged j
            where r.ctid = j.row and j.fence is null
            returning j.n, j.scope, j.id, j.token, j.events, r.revision
        ), logged as (
            insert into moments (scope, run_id, revision, at, token, format, events)
            select m.scope, m.id, m.revision, v_now, m.token, p_format, m.events::json
            from moved m where m.events is not null
        )
        select * from (
            select j.n, j.scope, j.id, j.taken, j.n in (select n from moved) as committed,
                j.fence, j.mail
            from judged j
        ) j
        where not j.committed or j.mail or j.taken is not null
    loop
        if v_entry.committed and v_entry.taken is not null then
            delete from inbox
            where (scope, run_id) = (v_entry.scope, v_entry.id) and number = any (v_entry.taken);
        end if;
        if v_entry.mail or not v_entry.committed then
            entry := v_entry.n;
            verdict := case when v_entry.committed then 'mail' else coalesce(v_entry.fence, 'busy') end;
            return next;
        end if;
    end loop;
end $$;

create function save_snapshot(
    p_epoch uuid, p_scope text, p_run text, p_revision bigint, p_format integer, p_snapshot json
) returns void language plpgsql set search_path from current as $$
begin
    perform check_epoch(p_epoch);
    insert into snapshots as s values (p_scope, p_run, p_revision, p_format, p_snapshot)
    on conflict (scope, run_id) do update
    set revision = excluded.revision, format = excluded.format, run = excluded.run
    where s.revision < excluded.revision;
end $$;
