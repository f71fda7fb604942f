-- A scope's moments in the order of their commits, and the check that wakes receivers.

-- A transaction's place in the feed. A run's moment takes this or its last moment's, whichever is
-- later, so a run stays in order; a reader stays below the oldest open transaction, so it skips
-- nothing. Transaction ids are used again after a restore or a failover. So a new epoch has a new
-- base, and so has a new timeline: at once here, and for good when a worker has noticed it.
create function feed_position(p_transaction xid8, p_base bigint, p_timeline integer)
returns bigint language plpgsql as $$
declare
    v_timeline integer := coalesce(server_timeline(), p_timeline);
begin
    -- pg_upgrade counts timelines from 1 again.
    return p_transaction::text::bigint + p_base + (1::bigint << 41) * case
        when v_timeline >= p_timeline then v_timeline - p_timeline else v_timeline
    end;
end $$;

create function feed_horizon() returns bigint language sql stable
return (
    select feed_position(pg_snapshot_xmin(pg_current_snapshot()), base, timeline) from store
);

-- It is inlined into its callers.
create function moments_after(p_scope text, p_position bigint, p_run text, p_revision bigint)
returns setof moments language sql stable as $$
    select * from moments
    where scope = p_scope and position is not null
        and (position, run_id, revision) > (p_position, p_run, p_revision)
    order by position, run_id, revision
$$;

-- The moments after a place. Those that an open transaction could still come before have no events.
-- Without `p_texts` the others have empty ones, which gets a reader past a moment that is unreadable.
-- A last row has only a place: how far moments have been pruned.
create function read_feed(
    p_epoch uuid, p_scope text, p_position bigint, p_run text, p_revision bigint, p_limit integer,
    p_texts boolean
) returns table (
    place bigint, run text, flow text, revision bigint, at bigint, format smallint, events text
) language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    v_horizon bigint;
begin
    perform enter_scope(p_epoch, p_scope, false);
    v_horizon := feed_horizon();
    return query
    select m.position, m.run_id,
        (select r.flow from runs r where (r.scope, r.id) = (p_scope, m.run_id)),
        m.revision, micros(m.at), m.format,
        case when m.position >= v_horizon then null when p_texts then m.events::text else '' end
    from (select * from moments_after(p_scope, p_position, p_run, p_revision) limit p_limit) m;
    place := coalesce((select head from streams where (scope, name) = (p_scope, E'\nfeed')), 0);
    return next;
end $$;

-- The entries that have something to read, or whose source is closed or gone.
create function check_marks(p_epoch uuid, p_batch json) returns setof bigint
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform check_epoch(p_epoch);
    return query
    select b.n from rows from (
        json_to_recordset(p_batch) as (
            kind text, scope text, name text, after bigint, position bigint, settled boolean
        )
    ) with ordinality as b (kind, scope, name, after, position, settled, n)
    where case b.kind
        when 'items' then (
            select s.head <> b.after or s.closed or s.queued from stream_state(b.scope, b.name) s
        )
        when 'moments' then not exists (
            select from runs r
            where (r.scope, r.id) = (b.scope, b.name) and r.revision = b.after offset 0
        )
        else (
            select b.settled is not true or m.position < (select feed_horizon())
            from moments_after(b.scope, b.position, b.name, b.after) m limit 1
        )
    end;
end $$;
