-- What the other files share, and the rules for all of them.
--
-- `migrate` installs these files with search_path set to Stepwell's schema, and adds the version of
-- the whole folder to each function's name: see `__init__.py`. The functions carry out decisions;
-- the core makes them. Every function runs with its caller's rights.
--
-- They are PL/pgSQL so that plans are kept without prepared statements, which PgBouncer cannot
-- carry. A kept plan may date from when the tables were empty, so each statement reaches a big
-- table only through a lateral subquery on its key, or by ctid, with other scans switched off.
-- That makes the scans of the small tables look costly, so JIT must be off too.
-- Functions that search by anything else are planned anew for each call.
--
-- What a worker calls does not wait for a row. It takes its locks with SKIP LOCKED, so that one run
-- can neither delay the others nor deadlock with them. Each call is one autocommit statement with a
-- short reply, so that a frozen worker holds no lock. Only evidence and snapshots, which hold
-- nothing up, wait for a pruner.
--
-- A batch is a JSON array of keys and numbers. Its events come apart from it, a line for each
-- entry, since parsing them as part of the batch would fail on NUL.

-- The engine's times are microseconds since 1970. Clamped, so that no row that a tenant has
-- written can fail a statement that serves others too.
create function micros(timestamptz) returns bigint language sql stable
return case when $1 is not null then
    (least(greatest(extract(epoch from $1), 0), 253402214400) * 1000000)::bigint
end;

create function instant(bigint) returns timestamptz language sql stable
return to_timestamp(0) + $1 * interval '1 microsecond';

-- What `runs.status` holds, for lists to search by. Each statement that changes one of these facts
-- calls it, and it is inlined there. `status_of` in the core tells the same from a loaded run.
create function run_status(p_ending text, p_suspensions text[], p_due boolean, p_claimed boolean)
returns text language sql immutable
return case
    when p_ending is not null then p_ending
    when p_suspensions is not null then 'suspended'
    when p_due then 'ready'
    when p_claimed then 'running'
    else 'waiting'
end;

-- It rises when a standby is promoted or a base backup is recovered. Null on a standby.
create function server_timeline() returns integer language sql volatile
return case when not pg_is_in_recovery() then
    ('x' || left(pg_walfile_name(pg_current_wal_lsn()), 8))::bit(32)::integer
end;

-- `bytes` for a run whose moments take this many. Small runs have 0, and no budget counts them.
create function counted_bytes(p_bytes bigint) returns bigint language sql immutable
return case when p_bytes >= 65536 then p_bytes else 0 end;

-- Whether this is a caller's transaction, which may stay open for long.
create function is_joined() returns boolean language sql stable
return current_setting('stepwell.joined', true) is not distinct from 'on';

create function read_store(out id uuid, out epoch uuid, out now bigint)
language plpgsql stable set search_path from current as $$
begin
    select s.id, s.epoch, micros(clock_timestamp()) into strict id, epoch, now from store s;
end $$;

-- Whatever the database's default is, our commits wait for the disk.
create function commit_durably() returns text language sql volatile
return case when current_setting('synchronous_commit') = 'off' then
    set_config('synchronous_commit', 'on', true)
end;

-- Raises unless the epoch is the caller's. Its lock on `store` lasts to the commit, so no write can
-- cross a change of the epoch or a migration. So it must be volatile, and be called first.
--
-- A transaction that stores moments gives its id, and gets its place in the feed. A worker gives
-- its timeline, if it goes by what it has read before.
--
-- Only other functions call it and the next, so they inherit their settings, which cost time to set.
create function check_epoch(
    p_epoch uuid, p_transaction xid8 default null, p_timeline integer default null
) returns bigint language plpgsql as $$
declare
    v_store record;
begin
    select base, timeline, xmin <> written_by as is_restored, commit_durably() into v_store
    from store where epoch = p_epoch;
    if not found then
        raise 'the epoch has changed' using errcode = 'SW001';
    elsif p_transaction is null and p_timeline is null then
        return null;
    elsif v_store.is_restored then
        raise 'the store has been restored' using errcode = 'SW003';
    elsif p_timeline <> server_timeline() then
        raise 'the timeline has changed' using errcode = 'SW004';
    end if;
    return feed_position(p_transaction, v_store.base, v_store.timeline);
end $$;

-- Begins a client's call, as `check_epoch` does. Under row-level security, the rest of the
-- transaction sees one scope.
create function enter_scope(
    p_epoch uuid, p_scope text, p_writing boolean, p_transaction xid8 default null
) returns bigint language plpgsql as $$
declare
    v_position bigint := check_epoch(
        p_epoch, case when p_writing then coalesce(p_transaction, '0') end
    );
begin
    perform set_config('stepwell.scope', p_scope, true);
    if p_writing and not is_joined() then
        -- A caller's transaction may hold the same key. Hold no connection or batch for that.
        set local lock_timeout = '100ms';
    end if;
    if p_writing and exists (select from disabled_scopes where scope = p_scope) then
        raise 'the scope is disabled' using errcode = 'SW002', detail = p_scope;
    end if;
    return v_position;
end $$;
