"""Connections between the nodes of a job. Each side proves that it knows the job's key before it is listened to.

``matrix`` and ``check`` both use them, also to pass files on, since the nodes need not share a disk.
"""

from __future__ import annotations

import os
import re
import socket
import struct
from multiprocessing import connection
from pathlib import Path

_HANDSHAKE_SECONDS = 5  # so that a stranger who connects and says nothing holds nobody up for long
_CHUNK_BYTES = 1 << 20  # so that neither side holds a whole trace in memory
_ANY_FILE = r"[^/]+"


def set_timeout(link: connection.Connection, seconds: int) -> None:
    """A read or write that makes no headway for this long raises ``OSError``. With 0, none does."""
    with socket.socket(fileno=os.dup(link.fileno())) as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # notices a node that lost its power
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            raw.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def admit(listener: socket.socket, key: str) -> connection.Connection:
    """Raises ``OSError``, ``EOFError`` or ``AuthenticationError`` if nobody with the key has called."""
    link = connection.Connection(listener.accept()[0].detach())
    set_timeout(link, _HANDSHAKE_SECONDS)
    connection.deliver_challenge(link, key.encode())
    connection.answer_challenge(link, key.encode())
    set_timeout(link, 0)
    return link


def call(host: str, port: int, key: str, seconds: int) -> connection.Connection:
    """Raises as ``admit`` does, if the listener has not admitted it within ``seconds``."""
    raw = socket.create_connection((host, port), seconds)
    raw.setblocking(True)
    link = connection.Connection(raw.detach())
    set_timeout(link, seconds)
    connection.answer_challenge(link, key.encode())
    connection.deliver_challenge(link, key.encode())
    set_timeout(link, 0)
    return link


def send_files(link: connection.Connection, folder: Path, names: str = _ANY_FILE) -> None:
    """Send each file of ``folder`` whose name fits the regular expression ``names``.

    A file is its name, its chunks and an empty message. An empty name ends them.
    """
    for path in folder.iterdir():
        if path.is_file() and re.fullmatch(names, path.name):
            link.send_bytes(path.name.encode())
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    link.send_bytes(chunk)
            link.send_bytes(b"")
    link.send_bytes(b"")


def receive_files(link: connection.Connection, folder: Path, names: str = _ANY_FILE) -> None:
    """Write what ``send_files`` sends into ``folder``. Raises ``ConnectionError`` for a name that does not fit."""
    folder.mkdir(exist_ok=True)
    while name := link.recv_bytes().decode():
        if not re.fullmatch(names, name):
            raise ConnectionError(f"it sent {name!r}, which is none of the job's files")
        with open(folder / name, "wb") as file:
            while chunk := link.recv_bytes():
                file.write(chunk)
