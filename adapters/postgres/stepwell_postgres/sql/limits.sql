-- Limits: the core names a run's gates, and these functions count their tickets. A run that waits
-- at a gate is in no queue, so claims never meet it.
--
-- All changes to the counts take turns under one advisory lock. Whoever holds that waits for no
-- row, and a commit only marks its run's tickets as given back, so neither can hold up the other.

create function gates_lock() returns bigint language sql stable
return hashtextextended('gates', 'gates'::regclass::oid::bigint);

create function next_ticket(p_flows text[]) returns timestamptz
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return (
        select min(t.due_at) from unnest(p_flows) f, lateral (
            select due_at from tickets where flow = f and due_at is not null order by due_at limit 1
        ) t
    );
end $$;

create function give_back_tickets(p_scope text, p_run text, p_but text[]) returns void
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    update tickets set run_id = null, since = null, due_at = clock_timestamp()
    where (scope, run_id) = (p_scope, p_run) and gate <> all (p_but);
end $$;

-- Gives back the granted tickets that no worker is using. A pinned role can make its runs' rows say
-- anything, so this goes only by what workers have written.
create function free_idle_tickets(p_flows text[], p_worker bigint, p_own bigint[]) returns void
language plpgsql as $$
begin
    update tickets set run_id = null, due_at = clock_timestamp() where ctid = any (array(
        select t.ctid from unnest(p_flows) f, lateral (
            select ctid from tickets where flow = f and granted and run_id is not null and case
                when worker = p_worker then token <> all (p_own)
                when worker is null then granted_at < clock_timestamp() - interval '5 minutes'
                -- A dead worker's runs keep their places until another has had time to take them.
                else worker not in (
                    select id from workers where expires_at > clock_timestamp() - interval '1 minute'
                )
            end for update skip locked
        ) t
    ));
end $$;

-- Lets waiting runs through while there is room, one scope after another. Returns whether any.
create function serve_gate(p_gate text) returns boolean
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set enable_sort = off set plan_cache_mode = force_generic_plan as $$
declare
    v_gate gates;
    v_next record;
    v_count integer := 0;
    v_waits boolean;
begin
    select * into v_gate from gates where id = p_gate;
    while v_gate.taken + v_count < v_gate.capacity and v_count < 500 loop
        select t.* into v_next from unnest(array[v_gate.turn, '']) after, lateral (
            select ctid as row, scope, run_id from tickets
            where gate = p_gate and since is not null and scope > after
            order by scope, priority desc, since, number limit 1 for update skip locked
        ) t limit 1;
        exit when not found;
        update tickets set granted = true, granted_at = clock_timestamp(), since = null, due_at = case
            when not wake_run(v_next.scope, v_next.run_id) then clock_timestamp() + '50 ms'
        end where ctid = v_next.row;
        v_gate.turn := v_next.scope;
        v_count := v_count + 1;
    end loop;
    v_waits := exists (select from tickets where gate = p_gate and since is not null);
    if v_count > 0 then
        update gates set taken = taken + v_count, turn = v_gate.turn where id = p_gate;
    elsif v_gate.taken = 0 and not v_waits then
        delete from gates where id = p_gate;
    end if;
    if v_waits and v_gate.taken + v_count < v_gate.capacity then
        -- This ticket belongs to no run. It makes a worker come back and serve the gate again.
        insert into tickets (scope, gate, flow, due_at)
        values ('', p_gate, v_gate.flow, clock_timestamp());
    end if;
    return v_count > 0;
end $$;

-- Ends tickets, wakes runs that could not be woken before, and serves their gates.
create function attend_tickets(p_flows text[]) returns boolean
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := clock_timestamp();
    v_gate record;
    v_admitted boolean := false;
begin
    for v_gate in
        select t.gate, count(*) filter (where t.run_id is null and t.granted) as freed,
            array_agg(t.ctid) filter (where t.run_id is null) as ended,
            array_agg(t.ctid) filter (where t.run_id is not null) as unwoken
        from unnest(p_flows) f, lateral (
            select ctid, * from tickets where flow = f and due_at <= v_now
            order by due_at limit 1000 for update skip locked
        ) t group by t.gate
    loop
        delete from tickets where ctid = any (v_gate.ended);
        update gates set taken = taken - v_gate.freed where id = v_gate.gate and v_gate.freed > 0;
        if v_gate.unwoken is not null then
            update tickets set due_at = case
                when granted and not wake_run(scope, run_id) then v_now + '50 ms'
            end where ctid = any (v_gate.unwoken);
        end if;
        v_admitted := serve_gate(v_gate.gate) or v_admitted;
    end loop;
    return v_admitted;
end $$;

-- Takes each claimed run through its gates. The verdict is `admitted`; `limited`, and then its
-- claim has ended and it waits; or as for a commit, `busy`, `claim_lost` or `revision_changed`.
create function pass_gates(p_epoch uuid, p_worker bigint, p_batch json) returns setof text
language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_entry record;
    v_run record;
    v_gate record;
    v_granted boolean;
    v_room boolean;
    v_reached text[];
    v_mail boolean;
begin
    perform check_epoch(p_epoch);
    perform pg_advisory_xact_lock(gates_lock());
    perform attend_tickets(array(select distinct b ->> 'flow' from json_array_elements(p_batch) b));
    for v_entry in
        select * from json_to_recordset(p_batch)
            as (scope text, id text, token bigint, revision bigint, flow text, wake bigint, gates json)
    loop
        select ctid as row, claim, revision, priority, created_at, ticketed into v_run from runs
        where (scope, id) = (v_entry.scope, v_entry.id) for no key update skip locked;
        if not found then
            return next case
                when exists (select from runs where (scope, id) = (v_entry.scope, v_entry.id))
                then 'busy' else 'claim_lost'
            end;
            continue;
        elsif v_run.claim is distinct from v_entry.token or v_run.revision <> v_entry.revision then
            return next case
                when v_run.claim = v_entry.token then 'revision_changed' else 'claim_lost'
            end;
            continue;
        end if;

        v_reached := '{}';
        v_granted := true;
        for v_gate in
            select * from json_to_recordset(v_entry.gates) as (id text, rule text, capacity integer)
        loop
            update tickets set due_at = case when not granted then due_at end
            where v_run.ticketed and (scope, run_id, gate) = (v_entry.scope, v_entry.id, v_gate.id)
            returning granted into v_granted;
            if not found then
                insert into gates as g values (v_gate.id, v_entry.flow, v_gate.rule, v_gate.capacity)
                on conflict (id) do update set capacity = v_gate.capacity
                where g.capacity <> v_gate.capacity;
                select taken < capacity into v_room from gates where id = v_gate.id;
                v_granted := v_room
                    and not exists (select from tickets where gate = v_gate.id and since is not null);
                insert into tickets (scope, run_id, gate, flow, granted, priority, since, due_at)
                values (
                    v_entry.scope, v_entry.id, v_gate.id, v_entry.flow, v_granted, v_run.priority,
                    case when not v_granted then v_run.created_at end,
                    case when v_room and not v_granted then clock_timestamp() end
                );
                update gates set taken = taken + 1 where v_granted and id = v_gate.id;
            end if;
            v_reached := v_reached || v_gate.id;
            exit when not v_granted;
        end loop;
        if v_run.ticketed then
            perform give_back_tickets(v_entry.scope, v_entry.id, v_reached);
        end if;

        if v_granted then
            for v_gate in
                select * from json_to_recordset(v_entry.gates) as (id text, period bigint)
                where period is not null
            loop
                update tickets
                set run_id = null, due_at = clock_timestamp() + v_gate.period * interval '1 microsecond'
                where (scope, run_id, gate) = (v_entry.scope, v_entry.id, v_gate.id);
            end loop;
            update tickets set worker = p_worker, token = v_entry.token
            where (scope, run_id) = (v_entry.scope, v_entry.id);
            update runs set ticketed = true where ctid = v_run.row and not ticketed;
            return next 'admitted';
        else
            update tickets set worker = null
            where (scope, run_id) = (v_entry.scope, v_entry.id) and worker is not null;
            v_mail := exists (select from inbox where (scope, run_id) = (v_entry.scope, v_entry.id));
            update runs set ticketed = true, claim = null, queued = v_mail,
                status = run_status(null, suspensions, v_mail, false),
                wake_at = case when v_mail then clock_timestamp() else instant(v_entry.wake) end
            where ctid = v_run.row;
            return next 'limited';
        end if;
    end loop;
end $$;

-- Gives gates the capacities of a worker that opens.
-- `p_rules` has capacities by flow and rule. A gate of one of these flows
-- whose rule is gone lets all through, and they pass the new gates instead. Returns those flows
-- that have gates.
create function change_gates(p_epoch uuid, p_rules json) returns setof text
language plpgsql set search_path from current set jit = off as $$
begin
    perform check_epoch(p_epoch);
    perform pg_advisory_xact_lock(gates_lock());
    with changed as (
        update gates g set capacity = coalesce((r.value ->> g.rule)::integer, 2147483647)
        from json_each(p_rules) r
        where g.flow = r.key and g.capacity <> coalesce((r.value ->> g.rule)::integer, 2147483647)
        returning g.id, g.flow
    )
    insert into tickets (scope, gate, flow, due_at) select '', id, flow, clock_timestamp() from changed;
    return query select distinct flow from gates where flow in (select json_object_keys(p_rules));
end $$;
