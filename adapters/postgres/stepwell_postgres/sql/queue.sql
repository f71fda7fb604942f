-- Which runs a worker gets.
--
-- A run that is due is `queued`. Timers and leases are kept apart until they run out, so that a
-- claim looks only at scopes that have work, however many have runs parked.
--
-- Only `claim_runs` calls the others here, so they inherit its settings.

-- Makes due the runs that no code fitted, unless this worker has had them examined.
create function wake_mismatched(p_worker bigint, p_fingerprints text[]) returns void
language plpgsql as $$
begin
    update runs set examined_by = p_worker,
        wake_at = case when claim is null then clock_timestamp() else wake_at end
    where ctid = any (array(
        select r.ctid
        from unnest(p_fingerprints) f,
            (values (0, p_worker - 1), (p_worker + 1, 9223372036854775807)) others (low, high),
            lateral (
                select ctid from runs
                where fingerprint = f and examined_by between others.low and others.high
                order by examined_by limit 1000 for no key update skip locked
            ) r
    ));
end $$;

-- Makes due up to `p_limit` runs that older workers have set aside, if this one reads their format,
-- and returns whether there were any. They go just before the head of the queue, so that this claim
-- takes them rather than an older worker's.
create function wake_set_aside(p_fingerprints text[], p_format integer, p_limit integer)
returns boolean language plpgsql as $$
begin
    update runs set needs_format = null, wake_at = case when ended_at is null then (
        select least(min(wake_at), clock_timestamp()) - interval '1 microsecond'
        from queue_heads(p_fingerprints, '')
    ) end
    where ctid = any (array(
        select r.ctid from unnest(p_fingerprints) f, lateral (
            select ctid from runs where fingerprint = f and needs_format <= p_format
            order by needs_format limit p_limit for no key update skip locked
        ) r limit p_limit
    ));
    return found;
end $$;

-- Queues the runs whose timers or leases have run out. Returns whether there may be more.
create function queue_due(
    p_fingerprints text[], p_own bigint[], p_now timestamptz, p_worker bigint, p_lease interval
) returns boolean language plpgsql as $$
declare
    v_most constant integer := 2000;
    v_rows tid[];
begin
    v_rows := array(
        select due.ctid from unnest(p_fingerprints) f, lateral (
            select ctid from runs
            where fingerprint = f and not queued and wake_at <= p_now
                and (claim is null or claim = 0
                    or claim <> all (p_own) and (select may_take_over(p_worker, p_lease)))
            order by wake_at limit v_most for no key update skip locked
        ) due
    );
    if v_rows <> '{}' then
        update runs set queued = true, status = run_status(null, suspensions, true, claim is not null)
        where ctid = any (v_rows);
    end if;
    return cardinality(v_rows) >= v_most;
end $$;

-- The first queued run after a scope, for each fingerprint. It is inlined into its callers.
create function queue_heads(p_fingerprints text[], p_after text)
returns table (fingerprint text, scope text, wake_at timestamptz) language sql stable as $$
    select f, head.* from unnest(p_fingerprints) f, lateral (
        select scope, wake_at from runs where queued and fingerprint = f and scope > p_after
        order by scope, priority desc, queues_last, wake_at limit 1
    ) head
$$;

-- Up to `p_limit` scopes that have queued runs, in a ring from the one after `p_turn`.
create function scopes_in_turn(p_fingerprints text[], p_turn text, p_limit integer) returns text[]
language plpgsql stable as $$
declare
    v_scopes text[] := '{}';
    v_scope text := p_turn;
    v_wrapped boolean := false;
begin
    while cardinality(v_scopes) < p_limit loop
        select min(scope collate "C") into v_scope from queue_heads(p_fingerprints, v_scope);
        exit when v_scope = v_scopes[1] or (v_scope is null and v_wrapped);
        if v_scope is null then
            v_scope := '';
            v_wrapped := true;
        else
            v_scopes := v_scopes || v_scope;
        end if;
    end loop;
    return v_scopes;
end $$;

-- Shares `p_limit` claims evenly among scopes, whose turn is after `p_turn`. Within a scope the
-- order is by priority, then runs under way before the others, then longest due first.
--
-- `p_own` are the caller's claims, which it must not take from itself. `p_limited` are its flows
-- that may have tickets, if any. With `p_examine`, it also takes runs of orphaned versions, and
-- runs that were set aside for a format up to `p_format`. If versions have been stored since the
-- caller read `p_stamp`, it takes no orphans, and says so.
-- It takes large runs until their `bytes` pass `p_bytes`, and from then on only small ones.
--
-- A run comes with its moment if it has only one, and with its inbox, each only if it is small.
-- That spares most runs a load, and keeps the reply short.
create function claim_runs(
    p_epoch uuid, p_timeline integer, p_worker bigint, p_fingerprints text[], p_lease bigint,
    p_limit integer, p_bytes bigint, p_own bigint[], p_turn text, p_limited json, p_sweep boolean,
    p_examine boolean, p_format integer, p_stamp text, p_newest text[], p_newer text[]
) returns json language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_fingerprints text[] := p_fingerprints;
    v_lease interval := p_lease * interval '1 microsecond';
    v_flows text[];
    v_queued text[];
    v_scopes text[];
    v_now timestamptz;
    v_runs json[] := '{}';
    v_room integer := p_limit;
    v_stopped json;
    v_more boolean;
    v_examine_again boolean := false;
    v_admitted boolean := false;
    v_is_stale boolean := false;
    v_due timestamptz;
begin
    perform check_epoch(p_epoch, null, p_timeline);
    if p_sweep then
        perform sweep_inbox();
        select json_agg(json_build_array(scope, run_id)) into v_stopped from (
            select scope, run_id from inbox where not woken and kind = 'stop' order by at limit 500
        ) stops;
    end if;
    if p_examine then
        -- One statement, so that the stamp vouches for the versions.
        select stamp <> p_stamp, v_fingerprints || array(
            select orphaned_versions(p_worker, p_newest, p_newer) where stamp = p_stamp
        ) into v_is_stale, v_fingerprints from versions_stamp(p_fingerprints) stamp;
        perform wake_mismatched(p_worker, v_fingerprints);
        v_examine_again := wake_set_aside(v_fingerprints, p_format, p_limit);
    end if;
    if p_limited is not null then
        v_flows := array(select json_array_elements_text(p_limited));
        if p_sweep and may_take_over(p_worker, v_lease) then
            perform free_idle_tickets(v_flows, p_worker, p_own);
        end if;
        if next_ticket(v_flows) <= clock_timestamp() then
            v_admitted := pg_try_advisory_xact_lock(gates_lock()) and attend_tickets(v_flows);
        end if;
    end if;
    v_now := clock_timestamp();
    v_more := queue_due(v_fingerprints, p_own, v_now, p_worker, v_lease);

    -- Mostly one scope has all of the work, and there are no turns to take.
    select array_agg(head.fingerprint), case
        when min(head.scope collate "C") = max(tail.scope) then array[min(head.scope)]
    end into v_queued, v_scopes
    from queue_heads(v_fingerprints, '') head, lateral (
        select scope from runs where queued and fingerprint = head.fingerprint
        order by scope desc, priority, queues_last desc, wake_at desc limit 1
    ) tail;
    if v_queued is not null and v_scopes is null then
        v_scopes := scopes_in_turn(v_queued, p_turn, p_limit);
    end if;
    p_turn := coalesce(v_scopes[cardinality(v_scopes)], p_turn);
    -- If some scopes do not use their share, the loop shares the rest among those that did.
    while v_room > 0 and v_scopes <> '{}' loop
        with shares as materialized (
            select s.scope, v_room / cardinality(v_scopes)
                + (s.n <= v_room % cardinality(v_scopes))::integer as share
            from unnest(v_scopes) with ordinality s (scope, n)
        ), picked as materialized (
            select s.*, best.*, sum(bytes) over (rows unbounded preceding) - bytes as bytes_before
            from shares s, lateral (
                select lane.* from unnest(v_queued) f, lateral (
                    select ctid as row, claim as lapsed, priority, queues_last, wake_at, bytes
                    from runs
                    where queued and fingerprint = f and scope = s.scope
                        and (claim is null or claim <> all (p_own)) and (bytes = 0 or p_bytes > 0)
                    order by priority desc, queues_last, wake_at limit s.share
                    for no key update skip locked
                ) lane
                order by priority desc, queues_last, wake_at limit s.share
            ) best
        ), claimed as (
            -- A token for each run, made here, so that a repeat after a lost reply shares none.
            update runs r set claim = first_token(p_worker) + 1 + (random() * (2 ^ 44 - 2))::bigint,
                wake_at = v_now + v_lease,
                queued = false, queues_last = false, needs_format = null,
                status = run_status(null, suspensions, false, true)
            from picked p where r.ctid = p.row and (p.bytes = 0 or p.bytes_before < p_bytes)
            returning p.scope, p.share, p.bytes, p.priority, p.queues_last, p.wake_at, json_build_array(
                r.scope, id, fingerprint, p.lapsed is not null, case when p.lapsed is not null then (
                    select max(w.stall) from workers w where is_token_of(p.lapsed, w.id)
                ) end, micros(created_at), claim, emitted, r.revision, p.bytes, (
                    select array[m.format::text, m.events::text] from moments m
                    where r.revision = 1 and (m.scope, m.run_id, m.revision) = (r.scope, r.id, 1)
                        and pg_column_size(m.events) < 500 and pg_column_compression(m.events) is null
                ), (
                    -- Each message counts 50 bytes, so ten never fit, and `limit 10` hides none.
                    select case when coalesce(sum(size + 50), 0) < 500 then coalesce(json_agg(
                        json_build_array(
                            number, micros(at), kind, case when size < 500 then content::text end
                        ) order by number
                    ), '[]') end
                    from (
                        select * from inbox i where (i.scope, i.run_id) = (r.scope, r.id)
                        order by number limit 10
                    ) i
                )
            ) as run
        )
        select v_runs || array(
            select run from claimed order by priority desc, queues_last, wake_at
        ), array(select scope from claimed group by scope, share having count(*) = share),
            p_bytes - (select coalesce(sum(bytes), 0) from claimed)
        into v_runs, v_scopes, p_bytes;
        v_room := p_limit - cardinality(v_runs);
    end loop;

    -- When there is next something to claim. In the past, if there is a backlog.
    select min(wake_at) into v_due from (
        select timer.* from unnest(v_fingerprints) f, lateral (
            select wake_at from runs where fingerprint = f and not queued and wake_at is not null
            order by wake_at limit 1
        ) timer
        union all
        select least(wake_at, v_now) from queue_heads(v_queued, '')
    ) times;
    if v_flows is not null then
        v_due := least(v_due, next_ticket(v_flows));
    end if;
    return json_build_object(
        'now', micros(clock_timestamp()), 'runs', v_runs, 'turn', p_turn, 'stopped', v_stopped,
        'more', v_more, 'admitted', v_admitted, 'examine_again', v_examine_again,
        'stale', v_is_stale, 'due', micros(v_due)
    );
end $$;
