"""`python -m benchmarks.delay HOST PORT`: a proxy that adds 1 ms each way. It prints its port."""

import contextlib
import socket
import sys
import threading
import time


def pump(source: socket.socket, sink: socket.socket) -> None:
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError), sink:
        while data := source.recv(2**22):
            time.sleep(0.001)
            sink.sendall(data)
        sink.shutdown(socket.SHUT_RDWR)


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        while True:
            ends = listener.accept()[0], socket.create_connection((sys.argv[1], int(sys.argv[2])))
            for pair in (ends, ends[::-1]):
                threading.Thread(target=pump, args=pair, daemon=True).start()


if __name__ == "__main__":
    main()
