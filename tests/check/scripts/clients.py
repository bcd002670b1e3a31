"""Tries each kind of client on the servers that it is told of, and prints which got through. It needs no torch.

python clients.py TCP_PORT UDP_PORT SOCKET_PATH ABSTRACT_NAME
"""

import contextlib
import ctypes
import socket
import struct
import subprocess
import sys

tcp, udp, path, abstract = int(sys.argv[1]), ("127.0.0.1", int(sys.argv[2])), sys.argv[3], "\0" + sys.argv[4]


def native():
    libc = ctypes.CDLL(None)
    address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4s8x", tcp, socket.inet_aton("127.0.0.1"))
    if libc.connect(libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0), address, len(address)):
        raise ConnectionError


def connected_datagram():
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        client.connect(udp)
        assert client.getsockname()[0] == "127.0.0.1"
        client.send(b"connected")


CLIENTS = {
    "python": lambda: socket.create_connection(("localhost", tcp)),
    "native": native,
    "child": lambda: subprocess.run(["bash", "-c", f"exec 2> /dev/null 3<> /dev/tcp/127.0.0.1/{tcp}"], check=True),
    "fast-open": lambda: socket.socket().sendto(b"\n", socket.MSG_FASTOPEN, ("127.0.0.1", tcp)),
    "any-address": lambda: socket.socket().connect(("0.0.0.0", tcp)),
    "path": lambda: socket.socket(socket.AF_UNIX).connect(path),
    "abstract": lambda: socket.socket(socket.AF_UNIX).connect(abstract),
}
DATAGRAMS = (
    lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"sendto", udp),
    connected_datagram,
)

for name, client in CLIENTS.items():
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        client()
        print(name)
for send in DATAGRAMS:  # these never fail
    send()
with contextlib.suppress(ConnectionRefusedError):
    socket.socket(type=socket.SOCK_DGRAM).sendmsg([b"sendmsg"], [], 0, udp)
sys.exit("done")
