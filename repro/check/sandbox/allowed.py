"""The servers that a job may reach although they are not its own processes on this machine.

They are its ranks on other nodes, what the user has opened, and the services without which no program runs.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
from collections.abc import Iterable
from pathlib import Path

import psutil

from ...core.events.nodes import Listeners
from ...core.trace import read_event
from ..probes.rendezvous import ALL_HERE
from ..probes.sandbox_hooks import LOOKUPS
from .access import WEB_PORTS, Access, Host
from .socket_call import IP, Endpoint

_DNS_PORT = 53
_MPS_VARIABLE, _MPS_FOLDER = "CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"
# The daemons of the GPU driver, those that look up users and hosts, and the system's log. None keeps a job's data.
_SYSTEM_SOCKETS = (
    *("/run/nvidia", "/var/run/nvidia"),
    *("/run/nscd/", "/run/nslcd/", "/var/lib/sss/pipes/", "/run/samba/winbindd/", "/run/avahi-daemon/"),
    *("/run/systemd/resolve/", "/run/systemd/userdb/", "/run/systemd/io.system", "/run/systemd/journal/", "/dev/log"),
)


def _resolve(name: str) -> set[IP]:
    with contextlib.suppress(OSError, UnicodeError):
        return {Endpoint.of(str(found[4][0]), 0).address for found in socket.getaddrinfo(name, None)}
    return set()


def _name_servers() -> set[IP]:
    found: set[IP] = set()
    with contextlib.suppress(OSError):
        for address in re.findall(r"^nameserver\s+(\S+)", Path("/etc/resolv.conf").read_text(errors="replace"), re.M):
            found |= _resolve(address)
    return found or _resolve("127.0.0.1")  # the C library's default


def _mps_folders(thread: int) -> set[str]:
    """A launch script may have set the variable."""
    folders = {_MPS_FOLDER, os.environ.get(_MPS_VARIABLE)}
    with contextlib.suppress(psutil.Error):
        folders.add(psutil.Process(thread).environ().get(_MPS_VARIABLE))
    return {os.path.realpath(folder) for folder in folders if folder}


def other_nodes(scratch: str | Path) -> Listeners | None:
    """``None`` unless the ranks have met, and some are under another ``check``."""
    with contextlib.suppress(FileNotFoundError):
        listeners = read_event(Path(scratch, ALL_HERE), Listeners)
        return listeners if listeners.nodes > 1 else None
    return None


class Allowed:
    def __init__(self, scratch: str, access: Access) -> None:
        self._scratch, self._access = Path(scratch), access
        self._name_servers = _name_servers()
        self._names: dict[IP, list[str]] = {}  # under which the job or we have found each address, the latest last
        self._stores: set[Host] = set()
        self._read_so_far = 0

    def _read_lookups(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._scratch / LOOKUPS, "rb") as lookups:
            lookups.seek(self._read_so_far)
            while (line := lookups.readline()).endswith(b"\n"):
                self._read_so_far += len(line)
                name, addresses, store_port = json.loads(line)
                name = name.lower().rstrip(".")
                for address in addresses:
                    self._add_name(Endpoint.of(address, 0).address, name)
                if store_port:
                    self._stores.add(Host(name, store_port))

    def _add_name(self, address: IP, name: str) -> None:
        if name != str(address):
            self._names[address] = [*(other for other in self._names.get(address, ()) if other != name), name]

    def host_of(self, endpoint: Endpoint) -> Host:
        """As the job knows it."""
        name = self._names.get(endpoint.address, [str(endpoint.address)])[-1]
        return Host(name, None if endpoint.port in WEB_PORTS else endpoint.port)

    def _is_among(self, endpoint: Endpoint, hosts: Iterable[Host]) -> bool:
        """A large service has other addresses at each lookup, so those that the job was given count first."""
        names = {host.name for host in hosts if host.port in (None, endpoint.port)}
        if not names.isdisjoint([str(endpoint.address), *self._names.get(endpoint.address, ())]):
            return True
        for name in names:  # native code does not tell us what it looks up
            if not name.startswith(("/", "@")) and endpoint.address in _resolve(name):
                self._add_name(endpoint.address, name)
                return True
        return False

    def is_open(self, endpoint: Endpoint) -> bool:
        if self._access.all_hosts or (endpoint.port == _DNS_PORT and endpoint.address in self._name_servers):
            return True
        self._read_lookups()
        return self._is_among(endpoint, self._access.hosts)

    def socket_is_open(self, name: str, thread: int) -> bool:
        """``name`` is a path free of links, or an abstract name."""
        if self._access.all_hosts or Host(name) in self._access.hosts or name.startswith(_SYSTEM_SOCKETS):
            return True
        return os.path.dirname(name) in _mps_folders(thread)

    def is_a_rank_elsewhere(self, endpoint: Endpoint) -> bool:
        """Or the job's store, through which the nodes find each other in the first place."""
        listeners = other_nodes(self._scratch)
        if listeners and (str(endpoint.address), endpoint.port) in listeners.at:
            return True
        self._read_lookups()
        return self._is_among(endpoint, self._stores)
