"""Keeps a worker's leases from another process while a node holds the GIL.

No thread of the worker can run then. So the worker sends this file, run as a script, a line at
short intervals, and the script renews the leases when the lines stop but the worker's process still
runs. Most scripts never have to, so this file imports only the standard library until then.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from typing import Any, TypedDict


class Orders(TypedDict):
    """What to do if the worker falls silent."""

    conninfo: str
    sql: str
    params: list[Any]
    last_params: list[Any]
    """For the last renewal, which also records why the leases will lapse."""
    interval: float
    """Seconds between the worker's lines."""
    patience: float
    """Seconds of silence after which the leases are left to lapse."""


class StandIn:
    """The worker's end. Making it and `tell` raise `OSError` if the script cannot run."""

    def __init__(self) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to start")
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), *map(str, sys.path)]
        self._process = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        )

    def tell(self, orders: Orders) -> None:
        """Say that the worker's threads run. The pipe keeps the password out of `ps`."""
        assert self._process.stdin
        self._process.stdin.write(json.dumps(orders).encode() + b"\n")

    def close(self) -> None:
        with self._process:
            self._process.kill()


def _serve(worker: int) -> None:
    lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read, args=[lines], daemon=True).start()
    while True:
        orders: Orders = json.loads(lines.get())
        heard, is_last = time.monotonic(), False
        while lines.empty() and not is_last:
            time.sleep(orders["interval"] / 2)
            silence = time.monotonic() - heard
            if lines.empty() and silence > 2 * orders["interval"] and _is_running(worker):
                is_last = silence > orders["patience"]
                _renew(orders, orders["last_params" if is_last else "params"])


def _read(lines: "queue.SimpleQueue[bytes]") -> None:
    for line in sys.stdin.buffer:
        lines.put(line)
    os._exit(0)


def _is_running(worker: int) -> bool:
    """A stopped worker must lose its runs. A dead one's pipe may live on in a forked child."""
    import psutil

    with contextlib.suppress(psutil.NoSuchProcess):
        if (status := psutil.Process(worker).status()) != psutil.STATUS_ZOMBIE:
            return status not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    sys.exit()


def _renew(orders: Orders, params: list[Any]) -> None:
    import psycopg

    # The worker meets the same errors when it runs again, and reports them.
    with (
        contextlib.suppress(psycopg.Error),
        psycopg.connect(orders["conninfo"], autocommit=True, prepare_threshold=None) as connection,
    ):
        connection.execute(orders["sql"], params)


if __name__ == "__main__":
    # A signal to the whole group makes the worker drain, and it needs its leases until then.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.path[:] = sys.argv[2:]
    _serve(int(sys.argv[1]))
