"""A real worker whose every request to the database waits for the test to carry it out."""

import asyncio

from stepwell_postgres.transport.pools import Transport
from stepwell_postgres.transport.requests import Query, perform, perform_async
from stepwell_postgres.worker.engine import Engine


class SteppedTransport:
    def __init__(self, address):
        self.address, self._real = address, Transport(address, 1, patience=10)
        self.stepping, self.pending = False, []

    async def first_contact(self, op):
        return perform(op, self._real.reply_to)

    async def run(self, op):
        return await perform_async(op, self.reply_to)

    async def reply_to(self, request):
        if not self.stepping or not isinstance(request, Query) or "pg_notify" in request.sql:
            return self._real.reply_to(request)
        self.pending.append(Request(self, request))
        return await self.pending[-1].future

    async def close(self):
        self._real.close()


class Request:
    def __init__(self, transport, query):
        self._transport, self.query, self.reply = transport, query, None
        self.future = asyncio.get_running_loop().create_future()

    def execute(self):
        """As after a lost reply, it can be done again."""
        try:
            self.reply = self._transport._real.reply_to(self.query)
        except Exception as error:
            self.reply = error

    def roll_back(self, connection):
        with connection.transaction(force_rollback=True):
            connection.execute(self._transport.address.sql(self.query.sql), self.query.params)

    def deliver(self):
        self._transport.pending.remove(self)
        if not self.future.done():
            failed = isinstance(self.reply, Exception)
            (self.future.set_exception if failed else self.future.set_result)(self.reply)


class SteppedWorker:
    def __init__(self, worker, loop):
        self._loop, self._claiming = loop, None
        self.engine = Engine(worker._options, lambda: None, by_hand=True)
        self.engine._transport = self.transport = SteppedTransport(worker._options.address)
        loop.run_until_complete(self.engine.open())
        self.transport.stepping = True

    def claim(self):
        async def begin():
            return self.engine._spawn(self.engine._claimer.claim())

        if self._claiming is None or self._claiming.done():
            self.engine._claimer.sweep_soon()
            self._claiming = self._loop.run_until_complete(begin())

    def hear_of_all(self):
        for claim in list(self.engine._held):
            self._loop.call_soon(claim.hint)

    def renew(self):
        self.engine._renewer._renew(list(self.engine._held))

    def begin_to_close(self):
        self.engine.draining = True
        for claim in list(self.engine._held):
            self._loop.call_soon(claim.abandon_attempts)

    def kill(self):
        self._loop.run_until_complete(self.engine._shut_down())
