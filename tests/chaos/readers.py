"""Readers that follow the feed and a stream through the storm, and note all that they get."""

import threading

from stepwell.errors import HistoryLost, ReceiveTimeout
from stepwell_postgres.errors import DatabaseUnavailable


class Reader(threading.Thread):
    """`key` turns what is received into the row that `stored` selects for it."""

    def __init__(self, receiver, key, stored):
        super().__init__(daemon=True)
        self._receiver, self._key, self._stored = receiver, key, stored
        self._may_end, self.seen, self.told = threading.Event(), set(), 0
        self.start()

    def run(self):
        while True:
            is_last = self._may_end.is_set()
            try:
                self.seen.add(hash(self._key(self._receiver.recv(timeout=1))))
            except HistoryLost:
                self.told += 1
            except DatabaseUnavailable:
                pass
            except ReceiveTimeout:
                if is_last:
                    return

    def compare(self, db):
        """Reads to the end. Returns how many rows it has skipped, and how many it got were lost."""
        self._may_end.set()
        self.join()
        stored = set(map(hash, db.sql(self._stored)))
        return len(stored - self.seen), len(self.seen - stored)


def feed_reader(client):
    return Reader(
        client.feed(),
        lambda entry: (entry.run_id, entry.revision, entry.at),
        "select run_id, revision, at from moments",
    )


def stream_reader(stream):
    return Reader(
        stream.subscribe(),
        lambda item: (item.offset, item.value),
        f"select number, value::text::int from stream_items where stream = '{stream.name}'",
    )
