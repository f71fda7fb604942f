-- Listing runs, newest first.

-- A name and a value together might not fit into an index.
create function label_digest(p_name text, p_value text) returns bytea language sql stable
return substr(sha256(convert_to(p_name || E'\n' || p_value, 'UTF8')), 1, 12);

-- There are several ways to a page, each a set of lanes that an index has in order: one for each
-- flow and status, one for a parent, one for a label, one for questions. Statistics cannot tell which
-- is shortest for these very values, so it counts the start of each. Any way then checks every filter.
create function find_runs(
    p_epoch uuid, p_scope text, p_flow text, p_statuses json, p_since bigint, p_before bigint,
    p_before_id text, p_parent text, p_top_level boolean, p_asking boolean, p_labels jsonb,
    p_limit integer
) returns table (
    id text, flow text, status text, revision bigint, parent text, labels jsonb,
    started_at bigint, ended_at bigint
) language plpgsql stable set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set enable_sort = off set enable_incremental_sort = off as $$
declare
    v_statuses text[] := array(select json_array_elements_text(p_statuses));
    v_flows text[] := case
        when p_flow is null then array(select distinct name from flows) else array[p_flow]
    end;
    v_in_order constant text := $sql$
        scope = $1 and created_at >= $2 and (created_at, %1$I) < ($3, $4)
        order by created_at desc, %1$I desc offset 0
    $sql$;
    v_runs constant text := 'select * from runs where %s and ' || format(v_in_order, 'id');
    v_ways text[] := '{}';
    v_lane text;
    v_way text;
    v_best text;
    v_count bigint;
    v_least bigint := 2000 + 10 * p_limit;
begin
    perform enter_scope(p_epoch, p_scope, false);
    -- A way is a query with a gap before and after each lane, for what is asked of it.
    if p_parent is not null then
        v_lane := format(v_runs, format(
            'root = %L and parent = %L',
            (select coalesce(r.root, r.id) from runs r where (r.scope, r.id) = (p_scope, p_parent)),
            p_parent
        ));
        v_ways := v_ways || ('%1$s ' || replace(v_lane, '%', '%%') || ' %2$s');
    end if;
    if p_asking then
        v_ways := v_ways || ('%1$s ' || format(v_runs, 'asking') || ' %2$s');
    end if;
    v_ways := v_ways || array(
        select format($sql$
            %%1$s select r.* from (select * from labels where digest = %L and %s) l, lateral (
                select * from runs where (scope, id) = ($1, l.run_id) offset 0
            ) r %%2$s
        $sql$, label_digest(key, value), format(v_in_order, 'run_id'))
        from jsonb_each_text(p_labels)
    );
    if v_ways = '{}' or p_flow is not null or cardinality(v_statuses) < 7 then
        v_ways := v_ways || (
            select string_agg(format(
                '(select r.* from unnest($5) f, unnest($6) s, lateral (%%1$s %s %%2$s) r)',
                format(v_runs, 'flow = f and status = s and parent ' || kind)
            ), ' union all ')
            from unnest(array['is null', case when not p_top_level then 'is not null' end]) kind
            where kind is not null
        );
    end if;

    v_best := v_ways[1];
    foreach v_way in array case when cardinality(v_ways) > 1 then v_ways else '{}' end loop
        execute format('select count(*) from (select from (%s) r limit $7) r', format(v_way, '', ''))
        into v_count
        using p_scope, instant(p_since), instant(p_before), p_before_id, v_flows, v_statuses, v_least;
        if v_count < v_least then
            v_best := v_way;
            v_least := v_count;
        end if;
    end loop;

    return query execute format($sql$
        select id, flow, status, revision, parent, labels, micros(created_at), micros(ended_at)
        from (select * from (%s) r order by created_at desc, id desc limit $7) r
    $sql$, format(v_best, 'select * from (', $sql$) r
        where status = any ($6) and flow = coalesce($8, flow) and coalesce(labels, '{}') @> $9
            and ($10 is null or parent = $10) and not ($11 and parent is not null)
            and (asking or not $12)
        limit $7
    $sql$))
    using p_scope, instant(p_since), instant(p_before), p_before_id, v_flows, v_statuses, p_limit,
        p_flow, p_labels, p_parent, p_top_level, p_asking;
end $$;
