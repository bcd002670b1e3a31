"""Takes in the datagrams of sockets that a job has connected to a server that it may not reach.

Such a ``connect`` cannot simply fail. It sends nothing, and programs use it to learn their own address, as the C
library does at every lookup. So the job gets a socket with the right address of its own, whose datagrams end here.
"""

from __future__ import annotations

import contextlib
import os
import socket

from .socket_call import Endpoint, SocketCall


def _spelt_for(family: int, address: str) -> str:
    return f"::ffff:{address}" if family == socket.AF_INET6 and ":" not in address else address


class Sink:
    def __init__(self) -> None:
        self._sinks: dict[int, socket.socket] = {}  # by version of IP
        self._meant: dict[int, tuple[str, Endpoint]] = {}  # by the port of the job's socket: its program and its server

    def _sink(self, version: int) -> socket.socket:
        if version not in self._sinks:
            sink = socket.socket(socket.AF_INET if version == 4 else socket.AF_INET6, socket.SOCK_DGRAM)
            sink.setblocking(False)
            sink.bind(("127.0.0.1" if version == 4 else "::1", 0))
            self._sinks[version] = sink
        return self._sinks[version]

    def connect(self, call: SocketCall, server: Endpoint) -> None:
        """Replaces the job's socket. Raises what the job's own call would, such as that there is no route."""
        family, flags = socket.AF_INET6 if call.is_ipv6 else socket.AF_INET, call.flags
        with socket.socket(family, socket.SOCK_DGRAM) as route, socket.socket(family, socket.SOCK_DGRAM) as stand_in:
            route.connect((_spelt_for(family, str(server.address)), server.port))
            stand_in.bind((route.getsockname()[0], 0))
            address, port = self._sink(server.address.version).getsockname()[:2]
            stand_in.connect((_spelt_for(family, address), port))
            stand_in.setblocking(not flags & os.O_NONBLOCK)
            self._meant[stand_in.getsockname()[1]] = call.request.program, server
            call.request.hand_over(stand_in.fileno(), flags, call.descriptor)

    def drain(self) -> set[tuple[str, Endpoint]]:
        """Which program has sent something since the last time, and for whom."""
        ports = set()
        for sink in self._sinks.values():
            with contextlib.suppress(BlockingIOError):
                while True:
                    ports.add(sink.recvfrom(1)[1][1])
        return {self._meant[port] for port in ports if port in self._meant}
