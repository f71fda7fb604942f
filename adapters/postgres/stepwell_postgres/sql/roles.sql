-- The rights of roles, and whether row-level security binds the owner.

create function force_row_security(p_force boolean) returns void
language plpgsql set search_path from current as $$
declare
    v_table regclass;
begin
    for v_table in
        select c.oid from pg_class c join pg_policy p on p.polrelid = c.oid
        where c.relnamespace = (select relnamespace from pg_class where oid = 'store'::regclass)
            and p.polname = 'stepwell_scope' and c.relforcerowsecurity <> p_force
    loop
        perform pause_store();
        execute format(
            'alter table %s %s force row level security',
            v_table, case when not p_force then 'no' end
        );
    end loop;
end $$;

create function revoke_role(p_role name) returns void
language plpgsql set search_path from current as $$
begin
    perform commit_durably();
    delete from grants where role = p_role;
    if found and exists (select from pg_roles where rolname = p_role) then
        perform take_rights(p_role);
        execute format('revoke usage on schema %I from %I', current_schema, p_role);
    end if;
end $$;

-- Stepwell's own tables, since the schema may also hold the user's.
create function own_tables() returns setof regclass
language sql stable set search_path from current as $$
    select distinct to_regclass(substring(key from '^column (\w+)\.')) from json_object_keys((
        select objects from stepwell_migrations order by name collate "C" desc limit 1
    )) key where starts_with(key, 'column ')
$$;

-- Also those that default privileges have given it.
create function take_rights(p_role name) returns void
language plpgsql set search_path from current as $$
begin
    execute format(
        'revoke all on %s from %I', (select string_agg(t::text, ', ') from own_tables() t), p_role
    );
end $$;

create function give_rights(p_role name, p_scope text, p_worker boolean, p_prunes boolean)
returns void language plpgsql set search_path from current as $$
declare
    v_grant text;
begin
    -- Only a role that prunes may change or delete a moment.
    foreach v_grant in array array[
        format('usage on schema %I', current_schema),
        'select on store, workers, runs, moments, snapshots, inbox, receipts, evidence, '
            'disabled_scopes, grants, stepwell_migrations, stepwell_functions',
        'select (fingerprint, name, document, public_settings, scope, created_at, served_at, '
            'version, upgraded), '
            'insert (fingerprint, name, document, settings, scope, version, upgraded) on flows',
        'insert on runs, moments, inbox, receipts',
        'update on runs',
        'select, insert on streams, stream_queue, stream_items, stream_consumers',
        'update on streams, stream_consumers',
        'delete on stream_queue, stream_consumers, inbox, receipts',
        'select, insert on labels',
        'select, insert, update, delete on schedules',
        'select, update (run_id, since, due_at) on tickets'
    ] || case when p_scope is null then array[
        'select, update (name, settings, scope, served_at, created_at, version, upgraded) on flows'
    ] end || case when p_worker then array[
        'update (base, timeline, failed_over_at, survived_to, written_by) on store',
        'select, insert, update, delete on lost_permits',
        'insert on workers, snapshots, evidence',
        'update on flows, workers, snapshots, inbox',
        'delete on workers',
        'select, insert, update, delete on gates, tickets'
    ] end || case when p_prunes then array[
        'update on moments',
        'delete on runs, moments, snapshots, evidence, stream_items, labels'
    ] end loop
        execute format('grant %s to %I', v_grant, p_role);
    end loop;
end $$;

-- Replaces any earlier grant. Returns what keeps the role from being bound, if anything does.
create function grant_role(p_role name, p_scope text, p_worker boolean, p_prunes boolean) returns text
language plpgsql set search_path from current as $$
declare
    v_obstacle text;
begin
    select case
        when r.rolsuper or pg_has_role(r.oid, c.relowner, 'member')
            then 'has the rights of the owner'
        when r.rolbypassrls and p_scope is not null then 'bypasses row-level security'
    end into v_obstacle
    from pg_roles r, pg_class c where r.rolname = p_role and c.oid = 'store'::regclass;
    if not found or v_obstacle is not null then
        return coalesce(v_obstacle, 'does not exist');
    end if;
    perform revoke_role(p_role);
    perform take_rights(p_role);
    -- Raising undoes the revocation too.
    if p_scope is not null and exists (
        select from own_tables() t where has_table_privilege(p_role, t, 'truncate, trigger')
            or has_any_column_privilege(p_role, t, 'select, insert, update')
            or has_table_privilege(p_role, t, 'delete')
    ) then
        raise 'the role has rights through PUBLIC or another role' using errcode = 'SW005';
    end if;
    insert into grants values (p_role, p_scope, p_worker, p_prunes);
    perform give_rights(p_role, p_scope, p_worker, p_prunes);
    return null;
end $$;

-- `migrate` calls it last. It extends grants and forced security to the tables that are new.
create function secure_new_tables() returns void
language plpgsql set search_path from current as $$
begin
    perform take_rights(role) from grants join pg_roles on rolname = role where scope is not null;
    perform give_rights(role, scope, worker, prunes) from grants join pg_roles on rolname = role;
    perform force_row_security(relforcerowsecurity) from pg_class where oid = 'runs'::regclass;
end $$;
