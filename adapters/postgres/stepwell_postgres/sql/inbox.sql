-- Putting messages into inboxes, and waking their runs.

-- Makes a run due. Returns false, without waiting, if the run is locked or claimed: under a claim
-- `wake_at` is the lease. It inherits its callers' settings.
create function wake_run(p_scope text, p_run text) returns boolean language plpgsql as $$
begin
    perform from runs where (scope, id) = (p_scope, p_run) and claim is null
    for no key update skip locked;
    if not found then
        return false;
    end if;
    -- The row is updated even if it is queued. A claim whose snapshot is too old to see the message
    -- then passes over the row.
    update runs set queued = true, wake_at = least(wake_at, clock_timestamp()),
        status = run_status(null, suspensions, true, false)
    where (scope, id) = (p_scope, p_run) and ended_at is null;
    return true;
end $$;

create function send_message(
    p_epoch uuid, p_scope text, p_run text, p_fingerprint text, p_max_unread bigint,
    p_id text, p_named boolean, p_token bigint, p_digest text,
    p_kind text, p_name text, p_content json,
    out receipt text, out woken boolean
) language plpgsql set search_path from current set jit = off set enable_seqscan = off
set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
begin
    perform enter_scope(p_epoch, p_scope, true);
    -- The loop runs a second time only if another sender takes the id meanwhile.
    loop
        select case
            when r.fingerprint <> p_fingerprint then 'stale'
            when earlier.token = p_token then 'accepted'
            when earlier.digest = p_digest then 'duplicate'
            when earlier.digest <> p_digest then 'conflict'
            when r.ended_at is not null then 'terminal'
            when p_kind = 'signal' and r.unread + (
                select count(*) from inbox i
                where (i.scope, i.run_id) = (p_scope, p_run) and i.kind = 'signal'
            ) >= p_max_unread then 'full'
        end into receipt
        from runs r
        left join receipts earlier
            on (earlier.scope, earlier.run_id, earlier.id) = (p_scope, p_run, p_id)
        where (r.scope, r.id) = (p_scope, p_run);
        if not found then
            receipt := 'stale';
        end if;
        if receipt is not null then
            return;
        end if;
        insert into receipts
        values (p_scope, p_run, p_id, p_token, p_digest, case when not p_named then now() end)
        on conflict do nothing;
        exit when found;
    end loop;
    receipt := 'accepted';
    -- A lock on the run would last until the caller commits.
    woken := case when is_joined() then false else wake_run(p_scope, p_run) end;
    insert into inbox (scope, run_id, at, woken, size, kind, name, content)
    values (
        p_scope, p_run, clock_timestamp(), woken, octet_length(p_content::text),
        p_kind, p_name, p_content
    );
end $$;

-- Wakes the runs whose senders could not.
create function sweep_inbox() returns void
language plpgsql as $$
declare
    v_run record;
begin
    for v_run in
        select distinct * from (select scope, run_id from inbox where not woken order by at) i
    loop
        if wake_run(v_run.scope, v_run.run_id) then
            -- Not `not woken`, which would let the plan use the index on all unwoken messages.
            update inbox set woken = true
            where (scope, run_id) = (v_run.scope, v_run.run_id) and woken::integer = 0;
        elsif not exists (select from runs where (scope, id) = (v_run.scope, v_run.run_id)) then
            -- It was pruned while the sender's transaction was open, and its id may be used again.
            delete from inbox where (scope, run_id) = (v_run.scope, v_run.run_id)
                and not exists (select from runs where (scope, id) = (v_run.scope, v_run.run_id));
            delete from receipts where (scope, run_id) = (v_run.scope, v_run.run_id)
                and not exists (select from runs where (scope, id) = (v_run.scope, v_run.run_id));
        end if;
    end loop;
end $$;
