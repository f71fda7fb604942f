-- What orders the versions of a flow, so that no worker adopts a run of a newer one.

alter table flows
    -- Its `version=`, or '' for none.
    add column version text not null default '',
    -- The versions for which its `upgrade=` has had a function. A line break stands for them all.
    add column upgraded text[] not null default '{}';
-- SQL cannot parse a document, which may hold NUL. Its keys are sorted, so this one comes last.
update flows set
    version = coalesce(
        substring(document::text from ',"version":("(?:[^"\\]|\\.)*")\}$')::json #>> '{}', ''
    ),
    upgraded = case when settings::text like '%,"has_upgrade":true,"needed_result":%'
        then array[E'\n'] else '{}'
    end;
