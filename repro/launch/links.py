"""Connections between the nodes of a job. Each side proves that it knows the job's key before it is listened to."""

from __future__ import annotations

import os
import socket
import struct
from multiprocessing import connection

_HANDSHAKE_SECONDS = 5  # so that a stranger who connects and says nothing holds nobody up for long


def set_patience(link: connection.Connection, seconds: int) -> None:
    """A read or write that makes no headway for this long raises ``OSError``. With 0, none does."""
    with socket.socket(fileno=os.dup(link.fileno())) as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # notices a node that lost its power
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            raw.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", seconds, 0))


def admit(listener: socket.socket, key: str) -> connection.Connection:
    """Raises ``OSError``, ``EOFError`` or ``AuthenticationError`` if nobody with the key has called."""
    link = connection.Connection(listener.accept()[0].detach())
    set_patience(link, _HANDSHAKE_SECONDS)
    connection.deliver_challenge(link, key.encode())
    connection.answer_challenge(link, key.encode())
    set_patience(link, 0)
    return link


def call(host: str, port: int, key: str, seconds: int) -> connection.Connection:
    """Raises as ``admit`` does, if the listener has not admitted it within ``seconds``."""
    raw = socket.create_connection((host, port), seconds)
    raw.setblocking(True)
    link = connection.Connection(raw.detach())
    set_patience(link, seconds)
    connection.answer_challenge(link, key.encode())
    connection.deliver_challenge(link, key.encode())
    set_patience(link, 0)
    return link
