-- Live workers, and the claims that they hold.

-- For a worker that opens, or that has found a new timeline. Returns the server's timeline.
create function register_worker(
    p_epoch uuid, p_id bigint, p_name text, p_fingerprints json, p_lease bigint, p_functions text,
    p_format integer, p_has_once_effects boolean
) returns integer language plpgsql set search_path from current as $$
declare
    v_timeline integer;
begin
    perform check_epoch(p_epoch, pg_current_xact_id());
    v_timeline := notice_failover();
    delete from workers
    where expires_at < clock_timestamp() - interval '7 days' and awaited_since is null;
    insert into workers (
        id, name, fingerprints, started_at, expires_at, functions, format, has_once_effects
    ) values (
        p_id, p_name, array(select json_array_elements_text(p_fingerprints)), clock_timestamp(),
        clock_timestamp() + p_lease * interval '1 microsecond', p_functions, p_format,
        p_has_once_effects
    ) on conflict do nothing;
    return v_timeline;
end $$;

create function unregister_worker(p_epoch uuid, p_timeline integer, p_id bigint) returns void
language plpgsql set search_path from current as $$
begin
    perform check_epoch(p_epoch, null, p_timeline);
    delete from workers where id = p_id;
    update workers set outlived_at = clock_timestamp() where id in (
        select id from workers where expires_at < clock_timestamp() for update skip locked
    );
end $$;

-- Whether a worker may take the runs whose leases have lapsed. After an outage every lease has, so
-- it first gives each other worker one lease's time to come back and renew.
create function may_take_over(p_worker bigint, p_lease interval) returns boolean
language plpgsql as $$
begin
    return not exists (
        select from workers me, workers other, store,
            greatest(pg_postmaster_start_time(), store.failed_over_at, case
                when me.renewed_at < clock_timestamp() - p_lease / 2 then clock_timestamp()
                else me.returned_at
            end) back
        where me.id = p_worker and other.id <> p_worker
            -- Its first renewal may be one that it began before the outage, for some of its runs.
            and (other.renewed_at < back
                or other.renewed_at < other.returned_at + (other.expires_at - other.renewed_at) / 4)
            and clock_timestamp() < back + (other.expires_at - other.renewed_at)
    );
end $$;

-- Extends a worker's leases and its registration. A claim that is locked just now is left out.
-- `p_stall` says why the worker will let them lapse, for whoever takes its runs over.
create function renew_claims(
    p_epoch uuid, p_timeline integer, p_worker bigint, p_lease bigint, p_batch json, p_stall text
)
returns table (entry bigint, renewed boolean)
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_rows tid[] := '{}';
    v_row tid;
begin
    perform check_epoch(p_epoch, null, p_timeline);
    update workers set expires_at = clock_timestamp() + p_lease * interval '1 microsecond',
        stall = p_stall, renewed_at = clock_timestamp(), returned_at = case
            when renewed_at < clock_timestamp() - (expires_at - renewed_at) / 2 then clock_timestamp()
            else returned_at
        end
    where id = p_worker;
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
    update runs set wake_at = clock_timestamp() + p_lease * interval '1 microsecond', queued = false,
        status = run_status(null, suspensions, false, true)
    where ctid = any (v_rows);
end $$;

-- The high bits of a claim's token tell which worker has it, so no step has to store that.
create function first_token(p_worker bigint) returns bigint language sql immutable
return (p_worker % (1 << 18)) << 44;

create function is_token_of(p_token bigint, p_worker bigint) returns boolean language sql immutable
return p_token > 0 and p_token >> 44 = first_token(p_worker) >> 44;

-- For a worker's stand-in, which does not know what the worker holds.
create function renew_all_claims(
    p_epoch uuid, p_timeline integer, p_worker bigint, p_lease bigint, p_stall text
) returns void language plpgsql set search_path from current set jit = off
set enable_seqscan = off as $$
begin
    perform renew_claims(p_epoch, p_timeline, p_worker, p_lease, (
        select json_agg(json_build_object('scope', r.scope, 'id', r.id, 'token', r.claim))
        from workers w join runs r on r.fingerprint = any (w.fingerprints)
        where w.id = p_worker and not r.queued and is_token_of(r.claim, p_worker)
            and r.wake_at <= statement_timestamp() + 2 * p_lease * interval '1 microsecond'
    ), p_stall);
end $$;

-- Ends the claims on runs that have something in a newer `format` than their worker reads. Such a
-- run leaves the queue, so that it slows no claim, until `wake_set_aside` puts it back. If nodes were
-- `interrupted`, it keeps a claim that no worker has, and its next holder sees a takeover.
--
-- Returns the entries that were locked, and must be sent again.
create function set_aside(p_epoch uuid, p_batch json) returns setof bigint
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_entry record;
    v_run record;
begin
    perform check_epoch(p_epoch);
    for v_entry in
        select * from rows from (
            json_to_recordset(p_batch)
                as (scope text, id text, token bigint, format smallint, interrupted boolean)
        ) with ordinality as b (scope, id, token, format, interrupted, n)
    loop
        select ctid as row, claim, ticketed into v_run from runs
        where (scope, id) = (v_entry.scope, v_entry.id) for no key update skip locked;
        if not found and exists (select from runs where (scope, id) = (v_entry.scope, v_entry.id)) then
            return next v_entry.n;
        elsif v_run.claim = v_entry.token then
            update runs set needs_format = v_entry.format, wake_at = null, queued = false,
                claim = case when v_entry.interrupted then 0 end, ticketed = false,
                status = run_status(null, suspensions, true, false)
            where ctid = v_run.row;
            if v_run.ticketed then
                perform give_back_tickets(v_entry.scope, v_entry.id, '{}');
            end if;
        end if;
    end loop;
end $$;

-- Suspends a claimed run that cannot be read, by a moment that needs no fold, and ends the claim.
create function suspend_damaged(
    p_epoch uuid, p_scope text, p_run text, p_token bigint, p_code text, p_format integer,
    p_events json
) returns void language plpgsql set search_path from current set jit = off
set enable_seqscan = off as $$
declare
    v_position bigint := check_epoch(p_epoch, pg_current_xact_id());
    v_run record;
begin
    select ctid as row, coalesce(p_code = any (suspensions), false) as is_known into v_run from runs
    where (scope, id, claim) = (p_scope, p_run, p_token) for no key update skip locked;
    if not found then
        return;
    end if;
    with moved as (
        update runs set claim = null, wake_at = null, queued = false, ticketed = false,
            revision = revision + (not v_run.is_known)::integer,
            position = greatest(position, v_position),
            suspensions = array_remove(suspensions, p_code) || p_code,
            status = run_status(null, array[p_code], false, false)
        where ctid = v_run.row returning revision, position
    )
    insert into moments (scope, run_id, revision, at, token, format, events, position)
    select p_scope, p_run, revision, clock_timestamp(), p_token, p_format, p_events, position
    from moved where not v_run.is_known
    on conflict do nothing;
    perform give_back_tickets(p_scope, p_run, '{}');
end $$;
