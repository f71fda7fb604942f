-- Reading runs and their histories.

-- A run that does not exist has no flow. Without `p_unfinished`, runs that go on are left out.
create function read_headers(p_epoch uuid, p_batch json, p_unfinished boolean)
returns table (
    entry bigint, flow text, fingerprint text, revision bigint, ended boolean, timeline integer,
    outcome text
)
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform check_epoch(p_epoch);
    return query
    select b.n, r.flow, r.fingerprint, r.revision, r.ended_at is not null, (select server_timeline()),
        r.outcome::text
    from rows from (json_to_recordset(p_batch) as (scope text, id text))
        with ordinality as b (scope, id, n)
    left join lateral (
        select * from runs where (runs.scope, runs.id) = (b.scope, b.id) offset 0
    ) r on true
    where p_unfinished or r.flow is null or r.ended_at is not null;
end $$;

-- For each run, in one snapshot of the database: a `run` row, a `snapshot` if that is later than
-- the revision that the caller has, the `moment`s from there on, and the inbox's `message`s.
-- With `p_inbox_bytes`, the messages have their contents until those add up to that, and so do all
-- stops. A client gives `p_scope`, and also gets the `evidence`.
create function load_runs(
    p_epoch uuid, p_timeline integer, p_scope text, p_batch json, p_snapshot_format integer,
    p_inbox_bytes bigint
)
returns table (entry bigint, kind text, number bigint, at bigint, head text, body text)
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_now timestamptz := clock_timestamp();
    v_micros bigint := micros(v_now);
begin
    if p_scope is null then
        perform check_epoch(p_epoch, null, p_timeline);
    else
        perform enter_scope(p_epoch, p_scope, false);
    end if;
    return query
    select b.n, part.*
    from rows from (json_to_recordset(p_batch) as (scope text, id text, after bigint))
        with ordinality as b (scope, id, after, n)
    left join lateral (
        select * from snapshots s
        where (s.scope, s.run_id) = (b.scope, b.id)
            and s.revision > b.after and s.format between 1 and p_snapshot_format
        offset 0
    ) s on true,
    lateral (
        select 'run', r.revision, v_micros,
            case
                when r.claim is not null then case when r.wake_at > v_now then 'claimed' end
                when r.ticketed and r.status = 'waiting' then 'limited'
            end, null
        from runs r where (r.scope, r.id) = (b.scope, b.id)
        union all
        select 'snapshot', s.revision, null, s.format::text, s.run::text where s.revision is not null
        union all
        select 'moment', m.revision, null, m.format::text, m.events::text
        from moments m
        where (m.scope, m.run_id) = (b.scope, b.id) and m.revision > coalesce(s.revision, b.after)
        union all
        select 'message', i.number, micros(i.at), concat(i.kind, E'\n', i.name),
            case when p_inbox_bytes > 0 and (
                i.kind = 'stop' or sum(i.size) over (order by i.number) - i.size < p_inbox_bytes
            ) then i.content::text end
        from inbox i where (i.scope, i.run_id) = (b.scope, b.id)
        union all
        select 'evidence', e.attempt, micros(e.at), e.node, e.result::text
        from evidence e where p_scope is not null and (e.scope, e.run_id) = (b.scope, b.id)
    ) part;
end $$;

create function read_moments(
    p_epoch uuid, p_scope text, p_run text, p_after bigint, p_limit bigint
)
returns table (revision bigint, at bigint, format smallint, events text)
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform enter_scope(p_epoch, p_scope, false);
    return query
    select m.revision, micros(m.at), m.format, m.events::text from moments m
    where (m.scope, m.run_id) = (p_scope, p_run) and m.revision > p_after
    order by m.revision limit p_limit;
end $$;

create function read_histories(p_epoch uuid, p_scope text, p_runs json)
returns table (entry bigint, revision bigint, at bigint, format smallint, events text)
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform enter_scope(p_epoch, p_scope, false);
    return query
    select b.n, m.revision, micros(m.at), m.format, m.events::text
    from json_array_elements_text(p_runs) with ordinality b (id, n), lateral (
        select * from moments m where (m.scope, m.run_id) = (p_scope, b.id) order by m.revision
    ) m;
end $$;

-- A run's place in its family, for ending a run that cannot be folded.
create function read_ancestry(
    p_epoch uuid, p_scope text, p_run text, out ancestors text[], out birth bigint
) language plpgsql stable set search_path from current set jit = off set enable_seqscan = off as $$
begin
    perform enter_scope(p_epoch, p_scope, false);
    select r.ancestors, r.birth into ancestors, birth from runs r
    where (r.scope, r.id) = (p_scope, p_run);
end $$;

create function read_children(p_epoch uuid, p_scope text, p_run text)
returns table (id text, flow text) language plpgsql stable set search_path from current
set jit = off set plan_cache_mode = force_custom_plan as $$
begin
    perform enter_scope(p_epoch, p_scope, false);
    return query
    select r.id, r.flow from runs r
    where (r.scope, r.parent) = (p_scope, p_run) and r.root = (
        select coalesce(p.root, p.id) from runs p where (p.scope, p.id) = (p_scope, p_run)
    ) order by r.birth;
end $$;

-- The descendants that have an open question, or without `p_asking` those that are suspended.
create function read_descendants(
    p_epoch uuid, p_scope text, p_root text, p_run text, p_asking boolean, p_limit bigint
) returns table (id text) language plpgsql stable set search_path from current
set jit = off set plan_cache_mode = force_custom_plan as $$
begin
    perform enter_scope(p_epoch, p_scope, false);
    return query
    select r.id from runs r
    where (r.scope, r.root) = (p_scope, p_root) and (r.suspensions is not null or r.asking)
        and case when p_asking then r.asking else r.suspensions is not null end
        and p_run = any (r.ancestors)
    order by r.created_at, r.birth limit p_limit;
end $$;
