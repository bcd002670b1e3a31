"""A socket call that a job waits in: which socket it is made on, and whom it addresses."""

from __future__ import annotations

import ctypes
import functools
import ipaddress
import os
import socket
import struct
from dataclasses import dataclass

from . import syscalls
from .seccomp import Notification

IP = ipaddress.IPv4Address | ipaddress.IPv6Address
_LONGEST_ADDRESS = 128  # struct sockaddr_storage
_NAME = struct.Struct("=QI")  # struct msghdr begins with the address and its length
_MESSAGE_BYTES, _MOST_MESSAGES = 64, 1024  # struct mmsghdr, and the kernel's limit on their number


@dataclass(frozen=True)
class Endpoint:
    address: IP
    port: int

    @classmethod
    def of(cls, address: str | bytes, port: int) -> Endpoint:
        """An IPv6 socket has a second spelling for each IPv4 address."""
        parsed = ipaddress.ip_address(address.partition("%")[0] if isinstance(address, str) else address)
        return cls(getattr(parsed, "ipv4_mapped", None) or parsed, port)


@dataclass(frozen=True)
class UnixName:
    """A path as the job spelt it, or @ and an abstract name."""

    text: str


@dataclass(frozen=True)
class OtherFamily:
    number: int


Peer = Endpoint | UnixName | OtherFamily


def _peer(raw: bytes) -> Peer | None:
    """``None`` for the kernel itself, and for no address."""
    (family,) = struct.unpack_from("=H", raw)
    if family == socket.AF_INET:
        port, address = struct.unpack_from("!2xH4s", raw)
        return Endpoint.of(address, port)
    if family == socket.AF_INET6:
        port, address = struct.unpack_from("!2xH4x16s", raw)
        return Endpoint.of(address, port)
    if family == socket.AF_UNIX:
        name = raw[2:]
        # As /proc/net/unix spells them.
        name = name.replace(b"\0", b"@") if name.startswith(b"\0") else name.partition(b"\0")[0]
        return UnixName(os.fsdecode(name)) if name else None
    return None if family in (socket.AF_UNSPEC, socket.AF_NETLINK) else OtherFamily(family)


class SocketCall:
    def __init__(self, request: Notification) -> None:
        self.request = request
        self.name = syscalls.OF_SOCKETS[request.number]
        self.descriptor = ctypes.c_int(request.values[0]).value
        self._link = f"/proc/{request.thread}/fd/{self.descriptor}"

    @property
    def inode(self) -> int:
        """The number by which the kernel's tables know the socket."""
        return os.stat(self._link).st_ino

    @functools.cached_property
    def _protocol(self) -> bytes:
        return os.getxattr(self._link, "system.sockprotoname")

    @property
    def is_tcp(self) -> bool:
        return b"TCP" in self._protocol

    @property
    def is_ipv6(self) -> bool:
        return b"v6" in self._protocol

    @property
    def flags(self) -> int:
        """Those of ``open``, such as O_NONBLOCK."""
        with open(f"/proc/{self.request.thread}/fdinfo/{self.descriptor}") as info:
            return int(info.read().split()[3], 8)

    def _addresses(self) -> list[tuple[int, int]]:
        """Where each lies in the job's memory, and its length."""
        values = self.request.values
        if self.name in ("bind", "connect"):
            return [(values[1], values[2])]
        if self.name == "listen":
            return []
        if self.is_tcp and not values[2 if self.name == "sendmsg" else 3] & socket.MSG_FASTOPEN:
            return []  # only with that flag does TCP heed the address of a message
        if self.name == "sendto":
            return [(values[4], values[5])]
        count = 1 if self.name == "sendmsg" else min(values[2] & 0xFFFFFFFF, _MOST_MESSAGES)
        return [_NAME.unpack(self.request.read(values[1] + n * _MESSAGE_BYTES, _NAME.size)) for n in range(count)]

    def peers(self) -> list[Peer]:
        found = []
        for place, length in self._addresses():
            if place and length & 0xFFFFFFFF:
                found.append(_peer(self.request.read(place, min(length & 0xFFFFFFFF, _LONGEST_ADDRESS))))
        return [peer for peer in found if peer]
