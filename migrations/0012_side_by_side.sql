-- stepwell: breaks earlier releases
--
-- From here on migrations change only tables and data. Functions are installed apart, a set for each
-- release, so that two releases can work on one store.

-- Whether the releases from before a migration cannot work with it.
alter table stepwell_migrations add column breaking boolean not null default false;

create table stepwell_functions (
    -- Each of the set's names ends in it.
    version text primary key,
    -- Each function with a digest of its body.
    objects json not null,
    installed_at timestamptz not null default clock_timestamp()
);

-- The functions that the earlier migrations made are a set too. This migration breaks them, so
-- `migrate` drops them.
insert into stepwell_functions (version, objects)
select '', json_object_agg(key, value)
from stepwell_migrations, json_each(objects)
where name = '0011_roles.sql' and starts_with(key, 'function ');

-- The set that a worker calls, and the newest format that it reads.
alter table workers add column functions text, add column format smallint;

alter table runs rename column hindrances to suspensions;

-- While a run is set aside: the format that a worker must read to take it.
alter table runs add column needs_format smallint;
