"""Answers a job's socket calls, from any language or program, so that it reaches only its own ranks.

On this machine, a server counts as the job's own if a process under ``check`` holds its socket. On another node, the
``check`` there must have said so. Any other connection is refused as if the server were down, and the job goes on.
"""

from __future__ import annotations

import contextlib
import errno
import os
import struct
import time
from enum import Enum, auto

from . import refusals, sockets
from .access import Access, Host
from .allowed import Allowed, other_nodes
from .datagrams import Sink
from .overlay import Overlay
from .seccomp import Notification
from .socket_call import Endpoint, Peer, SocketCall, UnixName

# News of a rank's new port takes three looks of 0.1 s to go round the nodes, and several times that on loaded ones.
_NEWS_SECONDS = 5.0
_MOST_RECORDS = 100  # a crawler may try thousands of hosts, and the result names a few
_LENGTH_OF_MESSAGE = 2  # among the arguments of sendto


class _Server(Enum):
    ALLOWED = auto()
    FOREIGN = auto()
    NOBODY = auto()
    UNCONFIRMED = auto()  # it may be a rank on another node, whose check has yet to say so


def _path(call: SocketCall, name: UnixName) -> str:
    """Free of links. An abstract name stays as it is."""
    if name.text.startswith("@"):
        return name.text
    process = f"/proc/{call.request.thread}"
    return os.path.realpath(os.path.join(f"{process}/cwd", name.text.replace("/proc/self/", f"{process}/", 1)))


class Network:
    def __init__(self, scratch: str, access: Access, mounted: Overlay | None) -> None:
        self._scratch, self._access, self._overlay = scratch, access, mounted
        self._allowed, self._marks, self._sink = Allowed(scratch, access), sockets.Marks(), Sink()
        self._own_paths: set[str] = set()
        self._refused: set[Host] = set()
        self._waiting: list[tuple[float, SocketCall]] = []

    def note(self, request: Notification) -> None:
        """The job gives a socket a name or a port, so it is a server of the job's own."""
        call = SocketCall(request)
        with contextlib.suppress(OSError, OverflowError, struct.error):
            if call.name == "listen" or not call.is_tcp:
                self._marks.add(call.inode, request.thread)
            for peer in call.peers():
                if isinstance(peer, UnixName) and peer.text[0] != "@" and not os.path.lexists(_path(call, peer)):
                    self._own_paths.add(_path(call, peer))

    def serve(self, request: Notification) -> None:
        call = SocketCall(request)
        if call.name == "listen":
            self.note(request)
            request.answer(None)
        else:
            self._answer(call, time.monotonic() + _NEWS_SECONDS)

    def tick(self) -> None:
        """Call it often, also when the job makes no call."""
        waiting, self._waiting = self._waiting, []
        for deadline, call in waiting:
            self._answer(call, deadline)
        for program, server in self._sink.drain():
            self._record(program, self._allowed.host_of(server), is_a_datagram=True)

    def _answer(self, call: SocketCall, deadline: float) -> None:
        try:
            for peer in call.peers():
                server = self._server_at(call, peer)
                if server is _Server.UNCONFIRMED and time.monotonic() < deadline:
                    return self._waiting.append((deadline, call))
                if server is not _Server.ALLOWED:
                    return self._refuse(call, peer, server)
            call.request.answer(None)
        except (OSError, OverflowError, struct.error) as error:
            if self._access.all_hosts:
                call.request.answer(None)
            else:  # also for a process that hides its memory, which could be calling anyone
                call.request.answer(0, getattr(error, "errno", None) or errno.EINVAL)

    def _server_at(self, call: SocketCall, peer: Peer) -> _Server:
        if isinstance(peer, UnixName):
            return self._unix_server(call, peer)
        if not isinstance(peer, Endpoint):
            return _Server.ALLOWED if self._access.all_hosts else _Server.FOREIGN
        if call.name != "connect" or not call.is_tcp:  # it takes a port, and may get a reply there
            self._marks.add(call.inode, call.request.thread)
        if sockets.is_local(peer.address):
            server = self._local_server(call, peer)
        elif self._allowed.is_open(peer) or self._allowed.is_a_rank_elsewhere(peer):
            return _Server.ALLOWED
        else:
            is_new = self._allowed.host_of(peer) not in self._refused
            return _Server.UNCONFIRMED if is_new and call.is_tcp and other_nodes(self._scratch) else _Server.FOREIGN
        return _Server.ALLOWED if server is _Server.ALLOWED or self._allowed.is_open(peer) else server

    def _local_server(self, call: SocketCall, peer: Endpoint) -> _Server:
        exact, for_any = [], []
        for server, inode in sockets.servers("tcp" if call.is_tcp else "udp", call.request.thread):
            if server == peer and not peer.address.is_unspecified:
                exact.append(inode)
            elif server.port == peer.port and (server.address.is_unspecified or peer.address.is_unspecified):
                for_any.append(inode)
        holders = exact or for_any  # as the kernel chooses
        if call.is_tcp and not holders:
            return _Server.NOBODY
        return _Server.ALLOWED if all(map(sockets.is_marked, holders)) else _Server.FOREIGN

    def _unix_server(self, call: SocketCall, name: UnixName) -> _Server:
        path, holders = _path(call, name), sockets.named(name.text, call.request.thread)
        if path in self._own_paths or (name.text[0] in "@/" and any(map(sockets.is_marked, holders))):
            return _Server.ALLOWED
        if self._allowed.socket_is_open(path, call.request.thread):
            if self._overlay:
                self._overlay.uncover_socket(path)
            return _Server.ALLOWED
        if path.startswith("@"):
            return _Server.FOREIGN if holders else _Server.NOBODY
        # Raises what the job's own call would, if there is no such file. In a container the job has other files.
        os.stat(f"/proc/{call.request.thread}/root{name.text}" if name.text[0] == "/" else path)
        return _Server.FOREIGN

    def _refuse(self, call: SocketCall, peer: Peer, server: _Server) -> None:
        is_a_datagram = isinstance(peer, Endpoint) and not call.is_tcp
        if isinstance(peer, Endpoint) and is_a_datagram and call.name == "connect":
            self._sink.connect(call, peer)
            return call.request.answer(0)
        if server is not _Server.NOBODY:
            self._record(call.request.program, self._host_of(call, peer), is_a_datagram)
        if is_a_datagram and call.name == "sendto":  # it is lost, as any may be, and few senders expect an error
            return call.request.answer(call.request.values[_LENGTH_OF_MESSAGE])
        return call.request.answer(0, errno.ECONNREFUSED)

    def _host_of(self, call: SocketCall, peer: Peer) -> Host:
        if isinstance(peer, Endpoint):
            return self._allowed.host_of(peer)
        return Host(_path(call, peer) if isinstance(peer, UnixName) else "all")

    def _record(self, program: str, host: Host, is_a_datagram: bool) -> None:
        if host not in self._refused and len(self._refused) < _MOST_RECORDS:
            refusals.record_connection(self._scratch, program, str(host), is_a_datagram)
        self._refused.add(host)
