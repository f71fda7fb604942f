-- Finding the runs of other versions than those that are deployed.

-- Changes whenever the order of these flows' versions may have.
create function versions_stamp(p_fingerprints text[]) returns text language sql stable as $$
    select concat(count(*), ' ', micros(max(created_at))) from flows
    where name in (select name from flows where fingerprint = any (p_fingerprints))
$$;

-- The stamp, and in the same snapshot the versions of each of these flows.
create function read_lineages(p_fingerprints text[], p_names json, out stamp text, out lineages json)
language plpgsql stable set search_path from current as $$
begin
    stamp := versions_stamp(p_fingerprints);
    select json_object_agg(name, read_versions(name)) into lineages
    from json_array_elements_text(p_names) name;
end $$;

-- The versions that no live worker holds, of the flows for which this worker is the one to examine
-- them. It is if no other has a newer version, or has started later with the same: so an older
-- worker cannot suspend a run that a newer could adopt.
--
-- The core orders versions. `p_newest` has the worker's newest of each flow, and `p_newer` all that
-- are newer than those, whose runs it leaves.
create function orphaned_versions(p_worker bigint, p_newest text[], p_newer text[])
returns setof text language plpgsql stable as $$
begin
    return query
    with held as materialized (
        select f.name, f.fingerprint, w.started_at > me.started_at as is_later
        from workers me, workers w join flows f on f.fingerprint = any (w.fingerprints)
        where me.id = p_worker and w.expires_at > clock_timestamp()
    ), examined as (
        select name from flows where fingerprint = any (p_newest)
        except
        select name from held
        where fingerprint = any (p_newer) or (is_later and fingerprint = any (p_newest))
    )
    select f.fingerprint from flows f join examined using (name)
    where f.fingerprint <> all (p_newer) and f.fingerprint not in (select fingerprint from held);
end $$;

-- Each of the three indexes that it reads has a part of them. It is inlined into its callers.
create function unfinished_runs(p_fingerprint text)
returns table (scope text, id text, revision bigint, bytes bigint, examined_by bigint)
language sql stable as $$
    select scope, id, revision, bytes, examined_by from runs
    where fingerprint = p_fingerprint and queued
    union all
    select scope, id, revision, bytes, examined_by from runs
    where fingerprint = p_fingerprint and not queued and wake_at is not null
    union all
    select scope, id, revision, bytes, examined_by from runs
    where fingerprint = p_fingerprint and not queued and wake_at is null and ended_at is null
$$;

-- The versions that have unfinished runs. `mismatched` are suspended since no code has fitted them.
-- With `p_orphans`, only the versions that no live worker holds.
create function count_unfinished(p_epoch uuid, p_scope text, p_orphans boolean)
returns table (flow text, fingerprint text, runs bigint, mismatched bigint)
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off as $$
begin
    perform check_epoch(p_epoch);
    return query
    with versions as materialized (
        select f.name, f.fingerprint, f.created_at from flows f
        where not p_orphans or not exists (
            select from workers w
            where w.expires_at > clock_timestamp() and f.fingerprint = any (w.fingerprints)
        )
    )
    select v.name, v.fingerprint, counts.* from versions v, lateral (
        select count(*) as runs, count(examined_by) from unfinished_runs(v.fingerprint)
        where scope = coalesce(p_scope, scope)
    ) counts
    where counts.runs > 0 order by v.name, v.created_at;
end $$;

-- All at once, since a run that wakes moves from one index to another, and pages would miss it.
create function list_unfinished(
    p_epoch uuid, p_scope text, p_fingerprint text, p_mismatched boolean, p_limit bigint
) returns table (scope text, id text, revision bigint, bytes bigint)
language plpgsql stable set search_path from current set jit = off set enable_seqscan = off as $$
begin
    perform check_epoch(p_epoch);
    return query
    select * from (
        select r.scope, r.id, r.revision, r.bytes from unfinished_runs(p_fingerprint) r
        where r.scope = coalesce(p_scope, r.scope) and (p_mismatched or r.examined_by is null)
        limit p_limit
    ) found order by 1, 2;
end $$;
