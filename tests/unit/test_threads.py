"""The pool of threads for `def` nodes."""

import threading

from stepwell.execution.threads import Threads
from tests.support.waiting import DEADLINE, until


def test_no_job_waits_for_another_to_end_and_the_threads_end_when_it_closes():
    pool, seen = Threads(), set()
    for _ in range(20):
        barrier, passed = threading.Barrier(30, timeout=DEADLINE), []

        def job(barrier=barrier, passed=passed):
            seen.add(threading.current_thread())
            passed.append(barrier.wait())

        for _ in range(barrier.parties):
            pool.submit(job)
        until(lambda passed=passed: len(passed) == 30)
    assert len(seen) < 100
    pool.close()
    until(lambda: not any(thread.is_alive() for thread in seen))


def test_a_job_that_comes_as_the_only_thread_goes_idle_is_not_left_behind():
    pool, done = Threads(), threading.Semaphore(0)
    for _ in range(5000):
        pool.submit(done.release)
        assert done.acquire(timeout=DEADLINE)
    pool.close()
