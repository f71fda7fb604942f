create index concurrently runs_parked on runs (fingerprint)
where wake_at is null and ended_at is null;
