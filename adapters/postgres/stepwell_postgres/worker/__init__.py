"""The worker: `claimer` takes due runs, `held_run` moves one, `batches` stores many at once."""

from stepwell_postgres.worker.worker import Worker

__all__ = ["Worker"]
