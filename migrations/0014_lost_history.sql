-- Noticing failovers and outages, and trusting less of what a pinned role writes.

-- Without a key, a table that a publication covers cannot be updated.
alter table store add primary key (id),
    -- The server's timeline when a worker last looked, and when that last changed.
    add column timeline integer,
    add column failed_over_at timestamptz,
    -- A time up to which that failover is known to have lost nothing.
    add column survived_to timestamptz;
-- `written_by` equals `xmin` unless the row was restored from a dump, and must stay so.
do $$
declare
    v_is_original boolean := (select written_by in (xmin, pg_current_xact_id()::xid) from store);
begin
    update store set
        timeline = ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::integer;
    update store set written_by = xmin where v_is_original;
end $$;

alter table workers
    add column renewed_at timestamptz not null default clock_timestamp(),
    -- When it last came back after missing its renewals.
    add column returned_at timestamptz,
    -- When another worker, as it closed, found this one expired.
    add column outlived_at timestamptz,
    -- Why it has given its runs up though it lives, if it has.
    add column stall text,
    add column has_once_effects boolean not null default true,
    -- Set by a failover, until the worker has said which of its permits that lost.
    add column awaited_since timestamptz;

-- Permits that a worker had and a failover lost. If the run was lost too, `run_id` is its root's.
create table lost_permits (
    scope text collate "C" not null,
    run_id text collate "C" not null,
    node text not null,
    at timestamptz not null,
    primary key (scope, run_id, node)
);

alter table runs
    -- When an operator last said that its once-effects may go ahead.
    add column cleared_at timestamptz,
    -- About how much a load of it reads, if that is much. Otherwise 0.
    add column bytes bigint not null default 0;
update runs r set bytes = octet_length(m.events::text) from moments m
where r.queued and r.revision = 1 and (m.scope, m.run_id, m.revision) = (r.scope, r.id, 1)
    and pg_column_size(m.events) > 500 and octet_length(m.events::text) >= 65536;

-- Who holds a granted ticket, by columns that no client can write.
alter table tickets add column granted_at timestamptz default clock_timestamp(),
    add column worker bigint, add column token bigint;
create index tickets_granted on tickets (flow) where granted and run_id is not null;

-- Defaults may be secrets, so pinned roles read this column instead of `settings`. The stored text
-- begins with the defaults, and SQL cannot parse it, since it may hold NUL.
alter table flows add column public_settings text generated always as (
    regexp_replace(settings::text, '^\{"defaults":.*\](,"retries":\{)', '{"defaults":null\1')
) stored,
    -- The scope of the pinned role that stored it, which is the only one that goes by it.
    add column scope text collate "C";

do $$
declare
    v_is_owner text := $is$
        (select pg_has_role(relowner, 'usage')
        from pg_catalog.pg_class where oid = 'store'::regclass)
    $is$;
    v_pin text := '(select g.scope from grants g where g.role = current_user)';
begin
    -- Whatever rights default privileges have given a role, only the owner writes grants.
    execute format(
        'create policy stepwell_owner on grants as restrictive using (true) with check (%s)', v_is_owner
    );
    execute format($policy$
        create policy stepwell_give_back on tickets as restrictive for update
        using (%1$s is null or run_id is not null)
        with check (%1$s is null or (run_id is null and since is null and due_at <= clock_timestamp()))
    $policy$, v_pin);
    alter table flows enable row level security;
    execute format($policy$
        create policy stepwell_author on flows using (true) with check (
            %1$s is null or (scope = %1$s and served_at is null)
        )
    $policy$, v_pin);
    alter table lost_permits enable row level security;
    execute format($policy$
        create policy stepwell_scope on lost_permits using (
            exists (select from grants g where g.role = current_user and g.scope is null) or %s
        )
    $policy$, v_is_owner);
end $$;
