-- What follows a failover, which may have lost the latest commits.
--
-- The first worker to see a new timeline marks the workers from before as awaited. No permit is
-- granted until each has said which of its permits are lost, or its lease has passed. From then on
-- a run whose permit was lost is refused the same permit, and the core suspends it. If a worker
-- never comes back, that goes for every run from before the failover.

-- Makes `written_by` say that the row is in its own cluster. Call it after each change of the row.
create function stamp_store() returns void language plpgsql as $$
begin
    update store set written_by = xmin;
end $$;

-- Records a new timeline, if there is one. Returns the server's.
create function notice_failover() returns integer language plpgsql as $$
declare
    v_timeline integer := server_timeline();
    v_now timestamptz := clock_timestamp();
begin
    update store set base = feed_position('0', base, timeline), timeline = v_timeline,
        failed_over_at = v_now, survived_to = coalesce(
            pg_last_xact_replay_timestamp(),
            (select max(greatest(renewed_at, outlived_at)) from workers)
        )
    where timeline <> v_timeline;
    if found then
        perform stamp_store();
        -- A worker that had expired before the end of what survived cannot have lost anything.
        update workers set awaited_since = v_now, expires_at = v_now + (expires_at - renewed_at),
            renewed_at = v_now - interval '1 microsecond'
        where has_once_effects and awaited_since is null
            and expires_at > (select survived_to from store);
    end if;
    return v_timeline;
end $$;

-- Takes some of a worker's recent permits, notes those that the store lacks, and returns how many.
create function report_permits(p_epoch uuid, p_batch json) returns bigint
language plpgsql set search_path from current set jit = off set enable_seqscan = off as $$
declare
    v_count bigint;
begin
    perform check_epoch(p_epoch);
    with lost as (
        select b.scope, coalesce(r.id, b.root) as run_id, b.node
        from json_to_recordset(p_batch) as b (
            scope text, id text, root text, created bigint, revision bigint, at bigint, token bigint,
            node text
        ) left join lateral (
            select id, compacted from runs
            where (scope, id) = (b.scope, b.id) and micros(created_at) = b.created offset 0
        ) r on true
        -- An older permit that is missing has been pruned. The margin is for its commit.
        where coalesce(b.at > (select micros(survived_to - interval '10 min') from store), true)
        and not coalesce(r.compacted > 0 and b.revision <= r.compacted + 2, false) and not exists (
            select from moments m
            where (m.scope, m.run_id, m.revision, m.token) = (b.scope, b.id, b.revision, b.token)
            offset 0
        )
    ), noted as (
        insert into lost_permits select distinct scope, run_id, node, now() from lost
        on conflict (scope, run_id, node) do update set at = excluded.at
    )
    select count(*) into v_count from lost;
    return v_count;
end $$;

-- Returns the entries whose claims have lost a moment or an emitted item, and lets those lapse.
create function check_claims(p_epoch uuid, p_batch json) returns setof bigint
language plpgsql set search_path from current set jit = off set enable_seqscan = off as $$
declare
    v_entry record;
begin
    perform check_epoch(p_epoch);
    for v_entry in
        select * from rows from (
            json_to_recordset(p_batch)
                as (scope text, id text, token bigint, revision bigint, seen bigint, emitted bigint)
        ) with ordinality as b (scope, id, token, revision, seen, emitted, n)
        where not exists (
            select from runs r where (r.scope, r.id, r.claim) = (b.scope, b.id, b.token)
                and r.revision >= b.seen and r.emitted >= b.emitted offset 0
        ) or b.revision > 0 and not exists (
            select from moments m
            where (m.scope, m.run_id, m.revision, m.token) = (b.scope, b.id, b.revision, b.token)
            offset 0
        )
    loop
        update runs set claim = 0, wake_at = clock_timestamp()
        where (scope, id, claim) = (v_entry.scope, v_entry.id, v_entry.token);
        return next v_entry.n;
    end loop;
end $$;

-- A worker has reported its permits. If it has forgotten some that may be lost, a row that stays
-- awaited stands for those.
create function rejoin(p_epoch uuid, p_timeline integer, p_worker bigint, p_is_complete boolean)
returns void language plpgsql set search_path from current as $$
begin
    perform check_epoch(p_epoch, null, p_timeline);
    insert into workers (id, name, fingerprints, started_at, expires_at, awaited_since)
    select -p_worker, 'forgotten permits', '{}', now(), now(), now() where not p_is_complete
    on conflict (id) do update set awaited_since = now();
    update workers set awaited_since = null where id = p_worker;
end $$;

-- Why the permits for these nodes cannot be granted, if they cannot: `busy` or `history_lost`.
create function permit_fence(p_scope text, p_run text, p_nodes text[], p_lease interval)
returns text language plpgsql as $$
declare
    v_failed_over_at timestamptz := (select failed_over_at from store);
    v_doubted_before timestamptz;
begin
    if v_failed_over_at is null then
        return null;
    end if;
    -- Workers that opened just before the failover have lost their rows, and need time to come back.
    if clock_timestamp() < v_failed_over_at + p_lease or exists (
        select from workers where awaited_since is not null and expires_at > clock_timestamp()
    ) then
        return 'busy';
    end if;
    v_doubted_before := (select max(awaited_since) from workers);
    return (
        select 'history_lost' from runs r, lateral (
            select created_at from runs where (scope, id) = (p_scope, coalesce(r.root, r.id)) offset 0
        ) root
        where (r.scope, r.id) = (p_scope, p_run) and coalesce(r.cleared_at, '-infinity') < greatest(
            case when root.created_at < v_doubted_before then v_doubted_before end, (
                select max(l.at) from lost_permits l
                where l.scope = p_scope and l.run_id in (r.id, r.root) and l.node = any (p_nodes)
            )
        )
    );
end $$;

-- An operator vouches for all runs: no permit is refused for an earlier failover any more.
create function forget_failovers(p_epoch uuid) returns void
language plpgsql set search_path from current as $$
begin
    perform check_epoch(p_epoch);
    delete from workers where awaited_since is not null and expires_at <= clock_timestamp();
    delete from lost_permits;
end $$;
