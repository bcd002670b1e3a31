"""Who holds which socket on this machine, and whether that is a job under ``check``.

A supervisor marks each socket that its job listens on, by holding an abstract Unix socket named after its inode. So the
ranks under several ``check`` commands on one machine find each other, and a mark ends with its supervisor.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterator

import psutil

from .socket_call import IP, Endpoint

_LISTENING = "0A"
_TABLES = {"tcp": 9, "tcp6": 9, "udp": 9, "udp6": 9, "unix": 6}  # and the column of the inode
# Marks of sockets that have been closed are dropped in batches of this size, which is far below the usual 1,024 files.
_MARKS_BETWEEN_SWEEPS = 100


def _rows(table: str, process: int | str) -> Iterator[list[str]]:
    """Of the network namespace that ``process`` is in. Without IPv6 its tables are missing."""
    with contextlib.suppress(FileNotFoundError), open(f"/proc/{process}/net/{table}", errors="surrogateescape") as rows:
        next(rows)
        for row in rows:
            yield row.rstrip("\n").split(None, 7 if table == "unix" else -1)


def _endpoint(text: str) -> Endpoint:
    """The tables print an address as 32-bit words in the machine's byte order."""
    digits, port = text.split(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return Endpoint.of(struct.pack(f"={len(words)}I", *words), int(port, 16))


def servers(protocol: str, process: int | str = "self") -> Iterator[tuple[Endpoint, int]]:
    """With its inode, each TCP socket that listens, or each UDP socket that has a port."""
    for table in (protocol, f"{protocol}6"):
        for row in _rows(table, process):
            if protocol == "tcp" and row[3] != _LISTENING:
                break  # those come first, and a busy machine has many thousands of the others
            yield _endpoint(row[1]), int(row[_TABLES[table]])


def named(name: str, process: int) -> list[int]:
    """The inodes of the Unix sockets that bear this name: the server's, and those that it has accepted."""
    return [int(row[_TABLES["unix"]]) for row in _rows("unix", process) if row[7:] == [name]]


def own_addresses() -> set[IP]:
    found = set()
    for addresses in psutil.net_if_addrs().values():
        for address in addresses:
            if address.family in (socket.AF_INET, socket.AF_INET6):
                found.add(Endpoint.of(address.address, 0).address)
    return found


def is_local(address: IP) -> bool:
    return address.is_loopback or address.is_unspecified or address in own_addresses()


def _mark(inode: int) -> str:
    return f"\0ddp-repro/socket/{inode}"


def is_marked(inode: int) -> bool:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_mark(inode)) == 0


def open_to_other_nodes() -> frozenset[tuple[str, int]]:
    """The addresses and ports at which jobs under ``check`` listen on this machine."""
    found = set()
    for server, inode in servers("tcp"):
        if is_marked(inode):
            for address in own_addresses() if server.address.is_unspecified else [server.address]:
                found.add((str(address), server.port))
    return frozenset(found)


class Marks:
    def __init__(self) -> None:
        self._held: dict[int, socket.socket] = {}
        self._sweep_at = 2 * _MARKS_BETWEEN_SWEEPS

    def add(self, inode: int, process: int) -> None:
        if is_marked(inode):
            return
        if len(self._held) >= self._sweep_at:
            self._sweep(process)
        mark = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        mark.bind(_mark(inode))
        self._held[inode] = mark

    def _sweep(self, process: int) -> None:
        """The latest stay, as a socket enters the tables only after the call that marks it."""
        alive: set[str] = set()
        for table, column in _TABLES.items():
            alive.update(row[column] for row in _rows(table, process) if len(row) > column)
        for inode in list(self._held)[:-_MARKS_BETWEEN_SWEEPS]:
            if str(inode) not in alive:
                self._held.pop(inode).close()
        self._sweep_at = len(self._held) + _MARKS_BETWEEN_SWEEPS
