"""A primary with a streaming standby, behind addresses that follow a failover."""

import contextlib
import itertools
import os
import shutil
import subprocess
from unittest import mock

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from stepwell_postgres.local.server import Server
from tests.support.proxy import Proxy
from tests.support.waiting import until


def ask(server, statement):
    with psycopg.connect(server.url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


class Cluster(contextlib.ExitStack):
    def __init__(self, directory):
        super().__init__()
        self._directories = (directory / f"server{n}" for n in itertools.count())
        self.primary, self.standby, self._fronts = self._server(), None, []
        self.primary.start()
        self._passfile = shutil.copy(self.primary._passfile, directory)
        self.url = self.front().url

    def _server(self):
        server = Server(next(self._directories))
        self.callback(self._discard, server)
        return server

    def _discard(self, server):
        if server.directory.exists():
            server.stop("immediate")
            shutil.rmtree(server.directory)

    def front(self):
        """A proxy that always leads to the primary."""
        proxy = self.enter_context(Proxy(make_conninfo(self.primary.url, passfile=self._passfile)))
        self._fronts.append(proxy)
        return proxy

    def add_standby(self, *, synchronous):
        standby, self._link = self._server(), self.enter_context(Proxy(self.primary.url))
        backup = [self.primary.bin / "pg_basebackup", "--checkpoint=fast", "--no-sync"]
        subprocess.run([*backup, "-D", standby._data, "-d", self.primary.url], check=True)
        password = self.primary._passfile.read_text().strip().rpartition(":")[2]
        port = conninfo_to_dict(self._link.url)["port"]
        source = f"host=127.0.0.1 port={port} user=stepwell password={password}"
        (standby._data / "postgresql.auto.conf").write_text(f"primary_conninfo = '{source}'\n")
        (standby._data / "standby.signal").touch()
        shutil.copy(self.primary._passfile, standby._passfile)
        for path in [standby._data, *standby._data.rglob("*")]:
            os.chown(path, standby._account.uid, -1)
        self.standby = standby
        with mock.patch.object(standby, "_ready", return_value=True):  # It is never "ready".
            standby.start()
        if synchronous:
            ask(self.primary, "alter system set synchronous_standby_names = '*'")
            ask(self.primary, "select pg_reload_conf()")
        wanted = f"('streaming', '{'sync' if synchronous else 'async'}')"
        state = f"select count(*) from pg_stat_replication where (state, sync_state) = {wanted}"
        until(lambda: ask(self.primary, state), "the standby to stream")

    def lag(self):
        """The standby gets all that has been written so far, and nothing more."""
        written = ask(self.primary, "select pg_current_wal_flush_lsn()")
        until(lambda: ask(self.standby, f"select pg_last_wal_receive_lsn() >= '{written}'"))
        self._link.go_down()

    def fail_over(self):
        self._discard(self.primary)
        self.primary, self.standby = self.standby, None
        assert ask(self.primary, "select pg_promote()")
        port = int(conninfo_to_dict(self.primary.url)["port"])
        for proxy in self._fronts:
            proxy._target = "127.0.0.1", port
