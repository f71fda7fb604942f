"""The same workloads on each engine, through its public API, with its default settings.

A module has `setup(url)`, and `opened(url, in_flight, serving)`, an async context that gives an
object with whichever of these the engine can do. With `serving` false it is only a client.

    chain(n), def_chain(n), single(n), fan_out(n)   one run that carries n, and returns it
    workflow(n)    the chain as a function. An engine without it is measured by its `chain`
    loop(size)     one run whose steps each double a number, which it collects; returns their sum
    map(size)      one run whose children each double a number; returns their sum
    append()       one run of APPENDS steps, each of which adds a `chunk`; returns the total length
    signal()       seconds from sending a signal to a parked run until its next step starts
    stream(count)  publishes that many items and reads them; returns how many were read

`in_memory()` gives a blocking `chain(n)` that has no database.
"""

import base64
import random

STEPS = 10
BRANCHES = 8
APPENDS = 200
PARKED = 0.05
"""Seconds after which a run that waits is taken to be idle."""


def chunk(n: int) -> str:
    """1 kB that does not compress."""
    return base64.b64encode(random.Random(n).randbytes(750)).decode()


async def nothing(*_: object) -> None:
    pass


def nothing_blocking(*_: object) -> None:
    pass
