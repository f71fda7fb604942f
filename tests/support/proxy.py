"""A loopback proxy in front of the test server, for cutting and black-holing connections."""

import contextlib
import socket
import threading

from psycopg.conninfo import conninfo_to_dict, make_conninfo


class Link:
    def __init__(self, client, server):
        self.client, self.server = client, server
        self.listens = self.silent = self.doomed = False

    def cut(self):
        for end in (self.client, self.server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    def __init__(self, url):
        target = conninfo_to_dict(url)
        self._target = target.get("host", "127.0.0.1"), int(target.get("port", 5432))
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.port = self._socket.getsockname()[1]
        self.url = make_conninfo(url, host="127.0.0.1", port=self.port, sslmode="disable")
        self.links = []
        self.refusing = False
        self.silence_at = None
        """Called with what a client sends. If true, the link is black-holed from there on."""
        self.lose_reply_to = None
        """Called with what a client sends. If true, the server gets it and its reply is lost."""
        self.swallow = None
        """Likewise, but the server does not get it."""
        self.on_loss = lambda: None
        """Called before the client can notice either."""
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
        self.go_down()

    def go_down(self):
        self.refusing = True
        for link in list(self.links):
            link.cut()

    def black_hole(self, *, new_links_too=False):
        for link in list(self.links):
            link.silent = True
        if new_links_too:
            self.silence_at = lambda data: True

    def listeners(self):
        return [link for link in self.links if link.listens and not link.silent]

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._socket.accept()
                if self.refusing:
                    client.close()
                    continue
                try:
                    link = Link(client, socket.create_connection(self._target))
                except ConnectionError:  # The server is down.
                    client.close()
                    continue
                self.links.append(link)
                for ends in [(link.client, link.server), (link.server, link.client)]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=(link, *ends), daemon=True).start()

    def _pump(self, link, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source is link.client:
                    link.listens |= b'listen "' in data
                    link.silent |= bool(self.silence_at and self.silence_at(data))
                    link.doomed |= bool(self.lose_reply_to and self.lose_reply_to(data))
                    lost = self.swallow and self.swallow(data)
                else:
                    lost = link.doomed
                if lost:
                    self.on_loss()
                    break
                if not link.silent:
                    sink.sendall(data)
        if link.silent and source is link.client:
            source.close()  # The server does not hear of that either.
            return
        link.cut()
        source.close()
        with contextlib.suppress(ValueError):
            self.links.remove(link)
