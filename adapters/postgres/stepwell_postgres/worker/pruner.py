"""Applies a worker's retention policy, beside its other work."""

import asyncio
import time
from typing import Any

from stepwell.logs import log
from stepwell_postgres.errors import AccessDenied, StaleEpoch
from stepwell_postgres.store.identity import Identity
from stepwell_postgres.store.retention import Pruned, Pruning, Retention
from stepwell_postgres.transport.pools import AsyncTransport
from stepwell_postgres.transport.requests import Query, perform_async


async def check_may_prune(transport: AsyncTransport) -> None:
    sql = "select has_table_privilege(%s, 'delete')"
    if not (await transport.reply_to(Query(sql, (f"{transport.address.quoted_schema}.moments",))))[
        0
    ][0]:
        raise AccessDenied("retention= needs the owner, or a role that is granted with prune=True")


async def keep_pruning(retention: Retention, transport: AsyncTransport, identity: Identity) -> None:
    async def at_half_speed(query: Query) -> Any:
        began = time.monotonic()
        reply = await transport.reply_to(query)
        await asyncio.sleep(min(time.monotonic() - began, 1))
        return reply

    while True:
        try:
            pruned = await perform_async(Pruning(identity).apply(retention), at_half_speed)
            if pruned != Pruned():
                log.info("%s", pruned)
        except StaleEpoch:
            raise
        except Exception:  # Runs matter more than disk space.
            log.exception("pruning has failed, and will be tried again")
        await asyncio.sleep(retention.every)
