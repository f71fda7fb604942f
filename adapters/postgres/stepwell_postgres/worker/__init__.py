"""The worker: `claimer` takes due runs, `claim` moves one, `committer` stores many at once."""

from stepwell_postgres.worker.worker import Worker

__all__ = ["Worker"]
