import time

DEADLINE = 30


def until(condition, what=None, deadline=DEADLINE):
    """Return the first true value of `condition()`, or fail the test at the deadline."""
    end, pause = time.monotonic() + deadline, 0.001
    while not (value := condition()):
        assert time.monotonic() < end, f"gave up waiting for {what or condition}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def parked(run):
    """The run's description once it can go no further by itself."""

    def resting():
        description = run.describe()
        return description if description.status not in ("ready", "running") else None

    return until(resting, f"{run} to park or end")


def reaching(run, status):
    """The run's description once it has `status`."""
    return until(lambda: (d := run.describe()).status == status and d, f"{run} to be {status}")
