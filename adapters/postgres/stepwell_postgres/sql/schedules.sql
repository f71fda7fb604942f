-- Schedules. The core decides what each becomes; a write is fenced by the token of the last.

create function read_schedules(p_epoch uuid, p_scope text, p_name text)
returns table (schedule text, held boolean, token bigint)
language plpgsql stable set search_path from current set plan_cache_mode = force_custom_plan as $$
begin
    perform enter_scope(p_epoch, p_scope, false);
    return query
    select s.schedule::text, s.held, s.token from schedules s
    where s.scope = p_scope and (p_name is null or s.name = p_name) order by s.name;
end $$;

-- Stores a schedule together with the runs of its ticks, so that each tick has exactly one. Returns
-- whether it is stored, now or before a lost reply.
create function save_schedule(
    p_epoch uuid, p_scope text, p_name text, p_old bigint, p_token bigint, p_flow text,
    p_wake bigint, p_held boolean, p_last_runs json, p_schedule json, p_batch json, p_events text
) returns boolean language plpgsql set search_path from current set jit = off
set enable_seqscan = off as $$
begin
    perform enter_scope(p_epoch, p_scope, true);
    if p_old is null then
        insert into schedules
        values (p_scope, p_name, p_token, p_flow, instant(p_wake), p_held, p_last_runs, p_schedule)
        on conflict do nothing;
    else
        update schedules set token = p_token, flow = p_flow, wake_at = instant(p_wake),
            held = p_held, last_runs = p_last_runs, schedule = p_schedule
        where (scope, name, token) = (p_scope, p_name, p_old);
    end if;
    if not found then
        return exists (select from schedules where (scope, name, token) = (p_scope, p_name, p_token));
    end if;
    if p_batch is not null then
        perform start_runs(p_epoch, p_scope, p_batch, p_events);
    end if;
    return true;
end $$;

create function delete_schedule(p_epoch uuid, p_scope text, p_name text) returns void
language plpgsql set search_path from current as $$
begin
    perform enter_scope(p_epoch, p_scope, true);
    delete from schedules where (scope, name) = (p_scope, p_name);
end $$;

-- The schedules of these flows that wake first. Only those that are due come with their text.
-- `p_unreadable` has the tokens of schedules that the caller leaves to newer workers.
create function next_schedules(p_epoch uuid, p_flows json, p_unreadable bigint[])
returns table (
    now bigint, wake bigint, scope text, name text, token bigint, schedule text, busy boolean
) language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := clock_timestamp();
begin
    perform check_epoch(p_epoch);
    return query
    select micros(v_now), micros(s.wake_at), s.scope, s.name, s.token,
        case when s.wake_at <= v_now then s.schedule::text end,
        s.wake_at <= v_now and exists (
            select from json_array_elements_text(s.last_runs) last, lateral (
                select r.ended_at from runs r where (r.scope, r.id) = (s.scope, last) offset 0
            ) r where r.ended_at is null
        )
    from json_array_elements_text(p_flows) f, lateral (
        select * from schedules s
        where s.flow = f and s.wake_at is not null and not s.held and s.token <> all (p_unreadable)
            and s.scope not in (select d.scope from disabled_scopes d)
        order by s.wake_at limit 20
    ) s order by s.wake_at limit 20;
end $$;

-- Puts off a schedule that cannot be read or saved, so that it does not hold up the others.
create function postpone_schedule(p_scope text, p_name text, p_token bigint) returns void
language plpgsql set search_path from current as $$
begin
    update schedules set wake_at = clock_timestamp() + '1 minute'
    where (scope, name, token) = (p_scope, p_name, p_token);
end $$;
