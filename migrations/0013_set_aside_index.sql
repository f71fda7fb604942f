create index concurrently runs_set_aside on runs (fingerprint, needs_format)
where needs_format is not null;
