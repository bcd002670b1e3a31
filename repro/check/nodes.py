"""Joins the ``check`` commands on the nodes of one job, with no disk between them.

The one beside rank 0 is the head. The others tell it how their ranks fare and where they listen. It passes those
ports on to every sandbox, and says when the watching ends. Then every node gets every node's records, so all come to
the same verdict, and start any further run together.
"""

from __future__ import annotations

import contextlib
import ipaddress
import secrets
import socket
import time
from collections.abc import Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from pathlib import Path

from ..core.errors import CannotRun
from ..core.events import Event
from ..core.events.nodes import LastLook, LastLooks, Listeners, NodeState, WatchEnded
from ..core.trace import decode, encode
from ..launch import connections
from ..launch.supervisor import Stop
from .probes import rendezvous

_LOCAL_RANKS_SECONDS = 1.0  # for this node's ranks to show up, before any others are looked for
_CALL_SECONDS = 60  # the head admits its callers one by one, between its looks at the job
_SILENCE_SECONDS = 120  # killing ranks, or passing on a large node's records, takes less
_RECORDS = r"\d+\.(trace|bin|fault)"  # the files that the ranks write
_BROKEN = (OSError, EOFError, AuthenticationError)


@contextlib.contextmanager
def _or_no_verdict() -> Iterator[None]:
    try:
        yield
    except _BROKEN as error:
        why = str(error) or "it closed the connection"
        raise CannotRun(
            f"lost the check on another node ({why}), so there is no verdict. See its output, and run check again on "
            "every node."
        ) from None


class Nodes:
    """With no other node, each step leaves this one's records as the job's. ``stop`` is what the head has ordered."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._listener: socket.socket | None = None
        self._key = secrets.token_hex(32)
        self._asked: float | None = None
        self._answered = self._called = False
        self._guests: dict[Connection, NodeState | None] = {}
        self._head: Connection | None = None
        self._looks = LastLooks((), 0)
        self._listeners: Listeners | None = None
        self.stop: Stop | None = None

    def close(self) -> None:
        for end in filter(None, (self._listener, self._head, *self._guests)):
            end.close()

    @property
    def is_guest(self) -> bool:
        return self._head is not None

    @property
    def has_company(self) -> bool:
        return bool(self._head or self._guests)

    def compare_notes(self, own: NodeState) -> list[NodeState]:
        """Call it at every look. The head gets the latest state of every node, and the others their own."""
        if (self._folder / rendezvous.REQUEST).exists():
            return self._lead(own)
        self._follow(own)
        return [own]

    # The head

    def _lead(self, own: NodeState) -> list[NodeState]:
        self._asked = self._asked or time.monotonic()
        all_here = 0 < len(own.ranks) == own.world
        if not self._answered and (all_here or time.monotonic() - self._asked > _LOCAL_RANKS_SECONDS):
            self._answered = True
            rendezvous.publish(self._folder / rendezvous.ANSWER, b"" if all_here else self._listen().encode())
        if self._listener:
            with contextlib.suppress(*_BROKEN):
                while True:
                    link = connections.admit(self._listener, self._key)
                    connections.set_timeout(link, _SILENCE_SECONDS)
                    self._guests[link] = None
        with _or_no_verdict():
            for link in self._guests:
                while link.poll():
                    self._guests[link] = decode(link.recv_bytes(), NodeState)
        states = [own, *filter(None, self._guests.values())]
        if 0 < len({rank for state in states for rank in state.ranks}) >= own.world:
            self._announce(Listeners(len(states), frozenset().union(*(state.listeners for state in states))))
        return states

    def _announce(self, listeners: Listeners) -> None:
        """The first time, this lets the ranks go on."""
        if self._listener:
            self._listener.close()
            self._listener = None
        if listeners != self._listeners:
            self._listeners = listeners
            with _or_no_verdict():
                for link in self._guests:
                    link.send_bytes(encode(listeners))
            rendezvous.publish(self._folder / rendezvous.ALL_HERE, encode(listeners))

    def _listen(self) -> str:
        """Only on the address that the job's own store is reached at. Returns the invitation, if that is possible."""
        master = (self._folder / rendezvous.REQUEST).read_text()
        with contextlib.suppress(OSError):
            family, _, _, _, address = socket.getaddrinfo(master, 0, type=socket.SOCK_STREAM)[0]
            if not ipaddress.ip_address(address[0]).is_unspecified:
                self._listener = socket.create_server(address, family=family)
                self._listener.setblocking(False)
                # By name, since it may be another address to the other nodes. Then they find nobody there.
                return f"{master} {self._listener.getsockname()[1]} {self._key}"
        return ""

    def _gather(self, stop: Stop, own: LastLook) -> LastLooks:
        looks = [own]
        for link in self._guests:
            link.send_bytes(encode(WatchEnded(stop.name)))
        for link in self._guests:
            while not isinstance(message := decode(link.recv_bytes(), Event), LastLook):  # states still on their way
                pass
            looks.append(message)
        for position, link in enumerate(self._guests, start=1):
            link.send_bytes(encode(LastLooks(tuple(looks), position)))
        return LastLooks(tuple(looks), 0)

    # The others

    def _follow(self, own: NodeState) -> None:
        invitation = self._folder / rendezvous.INVITATION
        if not self._called and invitation.exists() and invitation.read_text():
            self._called = True
            host, port, key = invitation.read_text().split()
            with contextlib.suppress(*_BROKEN):  # then the ranks wait in vain, which is inconclusive
                self._head = connections.call(host, int(port), key, _CALL_SECONDS)
                connections.set_timeout(self._head, _SILENCE_SECONDS)
        if self._head and not self.stop:
            with _or_no_verdict():
                self._head.send_bytes(encode(own))
                while not self.stop and self._head.poll():
                    message = decode(self._head.recv_bytes(), Event)
                    if isinstance(message, WatchEnded):
                        self.stop = Stop[message.why]
                    else:
                        rendezvous.publish(self._folder / rendezvous.ALL_HERE, encode(message))

    # The end

    def share_last_looks(self, stop: Stop, own: LastLook) -> None:
        """Before the ranks are killed, because those of the other nodes would take that for a failure."""
        with _or_no_verdict():
            if self._head:
                self._head.send_bytes(encode(own))
                self._looks = decode(self._head.recv_bytes(), LastLooks)
            else:
                self._looks = self._gather(stop, own)

    def share_records(self) -> list[tuple[LastLook, Path]]:
        """After the ranks are killed. For every node: its last look, and the folder here that has its records."""
        own = self._looks.own
        folders = [self._folder if n == own else self._folder / f"node{n}" for n in range(len(self._looks.looks))]
        with _or_no_verdict():
            if self._head:
                connections.send_files(self._head, self._folder, _RECORDS)
                for folder in folders[:own] + folders[own + 1 :]:
                    connections.receive_files(self._head, folder, _RECORDS)
            for link, theirs in zip(self._guests, folders[1:]):
                connections.receive_files(link, theirs, _RECORDS)
            for link, theirs in zip(self._guests, folders[1:]):
                for folder in folders:
                    if folder != theirs:
                        connections.send_files(link, folder, _RECORDS)
        return list(zip(self._looks.looks, folders))
