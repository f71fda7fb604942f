-- What `Admin` calls.

-- Appends the same moment to the next `p_limit` unfinished runs after a key, in one scope or in
-- all: with `p_suspend` to those that are not suspended as `p_code`, and otherwise to those that are.
-- Returns their count and the last key. Wake times stay, so timers do too.
create function suspend_runs(
    p_epoch uuid, p_scope text, p_code text, p_suspend boolean, p_format integer, p_events json,
    p_limit integer, inout last_scope text, inout last_id text, out count bigint
) language plpgsql set search_path from current set jit = off
set plan_cache_mode = force_custom_plan as $$
declare
    v_position bigint := check_epoch(p_epoch, pg_current_xact_id());
    v_rows tid[];
begin
    v_rows := array(
        select ctid from runs r
        where (p_scope is null or r.scope = p_scope) and (r.scope, r.id) > (last_scope, last_id)
            and ended_at is null and coalesce(p_code = any (suspensions), false) <> p_suspend
            and (p_suspend or r.scope not in (select scope from disabled_scopes))
        order by r.scope, r.id limit p_limit for no key update
    );
    with moved as (
        update runs set
            revision = revision + 1,
            position = greatest(position, v_position),
            (suspensions, status) = (
                select codes, run_status(
                    null, codes, (wake_at > clock_timestamp()) is not true, claim is not null
                ) from (
                    select case
                        when p_suspend then suspensions || p_code
                        else nullif(array_remove(suspensions, p_code), '{}')
                    end
                ) changed (codes)
            ),
            cleared_at = case when p_code = 'history_lost' then clock_timestamp() else cleared_at end,
            wake_at = case
                -- A worker that met the run while it was suspended has cleared it.
                when not p_suspend then coalesce(wake_at, clock_timestamp())
                -- No lease outlives its epoch.
                when p_code = 'epoch_rotated' and claim is not null then clock_timestamp()
                else wake_at
            end
        where ctid = any (v_rows)
        returning scope, id, revision, position
    ), logged as (
        insert into moments (scope, run_id, revision, at, token, format, events, position)
        select scope, id, revision, clock_timestamp(), 0, p_format, p_events, position from moved
    )
    select scope, id, count(*) over () into last_scope, last_id, count
    from moved order by scope desc, id desc limit 1;
    count := coalesce(count, 0);
end $$;

-- Waits for every statement that has checked the epoch, and holds off new ones until the commit.
-- The timeout keeps a queue from forming behind it: the caller tries again.
create function pause_store() returns void language plpgsql set search_path from current
set lock_timeout = '100ms' as $$
begin
    lock table store;
end $$;

-- Replaces the store's row, since a transaction with an old snapshot would not notice an update.
-- Returns false if the epoch is `p_new` already, as it is after a lost reply.
create function rotate_epoch(p_epoch uuid, p_new uuid) returns boolean
language plpgsql set search_path from current as $$
declare
    v_store store;
begin
    perform pause_store();
    select * into v_store from store;
    if v_store.epoch = p_new then
        return false;
    end if;
    perform check_epoch(p_epoch);
    perform replace_store(p_new);
    delete from workers;
    delete from lost_permits;
    update schedules set held = true;
    return true;
end $$;

-- Gives the store a row of this cluster, whose places in the feed are beyond all that it had.
create function replace_store(p_epoch uuid) returns void language plpgsql as $$
declare
    v_store store;
begin
    select * into v_store from store;
    truncate store;
    insert into store (id, epoch, timeline) values (v_store.id, p_epoch, server_timeline());
    -- The old cluster may have gone through timelines that no worker noticed.
    update store set base = greatest(base, v_store.base + (1::bigint << 48));
    perform stamp_store();
end $$;

-- For a store that was restored from a dump with nothing lost. Returns false if it was not restored.
create function confirm_move(p_epoch uuid) returns boolean
language plpgsql set search_path from current as $$
begin
    perform pause_store();
    perform check_epoch(p_epoch);
    if (select xmin = written_by from store) then
        return false;
    end if;
    perform replace_store(p_epoch);
    return true;
end $$;

create function release_schedules(p_epoch uuid, p_scope text) returns void
language plpgsql set search_path from current as $$
begin
    perform check_epoch(p_epoch);
    -- The token changes too. Otherwise a write that is under way would hold the schedule again.
    update schedules set held = false, token = token # 1
    where held and scope = coalesce(p_scope, scope);
end $$;

create function set_scope_disabled(p_epoch uuid, p_scope text, p_disabled boolean) returns void
language plpgsql set search_path from current as $$
begin
    perform pause_store();
    perform check_epoch(p_epoch);
    if p_disabled then
        insert into disabled_scopes values (p_scope) on conflict do nothing;
    else
        delete from disabled_scopes where scope = p_scope;
    end if;
end $$;

create function read_status(
    p_epoch uuid, out now bigint, out backlog bigint, out oldest bigint, out suspended bigint,
    out suspended_in json, out live_workers json, out set_aside bigint, out migration text
) language plpgsql stable set search_path from current set jit = off
set plan_cache_mode = force_custom_plan as $$
declare
    v_now timestamptz := clock_timestamp();
begin
    perform check_epoch(p_epoch);
    now := micros(v_now);
    select coalesce(sum(due.count), 0), micros(min(due.min)) into backlog, oldest
    from flows f, lateral (
        select count(*), min(wake_at) from runs r where r.fingerprint = f.fingerprint and queued
        union all
        select count(*), min(wake_at) from runs r
        where r.fingerprint = f.fingerprint and not queued and wake_at <= v_now
    ) due;
    with counts as (select scope, count(*) from runs where suspensions is not null group by scope)
    select (select coalesce(sum(count), 0) from counts), coalesce(json_object_agg(scope, count), '{}')
    into suspended, suspended_in from (select * from counts order by count desc, scope limit 20) most;
    select coalesce(json_agg(json_build_array(w.name, micros(w.started_at), (
        select coalesce(json_object_agg(fingerprint, name), '{}') from flows
        where fingerprint = any (w.fingerprints)
    )) order by w.started_at), '[]') into live_workers
    from workers w where w.expires_at > v_now;
    -- A worker takes the versions that it holds, and those of its flows that no live worker holds.
    with live as materialized (
        select w.format, f.name, f.fingerprint
        from workers w join flows f on f.fingerprint = any (w.fingerprints) where w.expires_at > v_now
    )
    select count(*) into set_aside from runs r
    where r.needs_format is not null and r.ended_at is null and not exists (
        select from live w where w.format >= r.needs_format and w.name = r.flow
            and (w.fingerprint = r.fingerprint or r.fingerprint not in (select fingerprint from live))
    );
    migration := (select max(name collate "C") from stepwell_migrations);
end $$;
