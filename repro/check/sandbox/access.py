"""What the user lets a job reach: the values of ``--network`` and ``--unshielded``."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import stat
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import urlsplit

from ...core.errors import BadInput

WEB_PORTS = (80, 443)  # these go without saying
_EVERYTHING = "all"


def _is_a_socket(path: str) -> bool:
    return os.path.exists(path) and stat.S_ISSOCK(os.stat(path).st_mode)


@dataclass(frozen=True)
class Host:
    """A name, an address, or a Unix socket: its path, or @ and its abstract name. Without a ``port``, any port."""

    name: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> Host:
        """Also takes a URL, which is how a script has its server written down."""
        text = text.removeprefix("unix://")
        if text.startswith("@"):
            return cls(text)
        if text.startswith(("/", "./", "../", "~")) or _is_a_socket(text):
            return cls(os.path.realpath(os.path.expanduser(text)))
        with contextlib.suppress(ValueError):
            return cls(str(ipaddress.ip_address(text)))
        with contextlib.suppress(ValueError):
            url = urlsplit(text if "://" in text else f"//{text}")
            is_a_range = re.fullmatch(r"[\d.]+/\d+", text)
            if re.fullmatch(r"\w[\w.-]*|[\da-f:]+", url.hostname or "") and not is_a_range:
                return cls(str(url.hostname).rstrip("."), url.port)
        raise BadInput(
            f"--network: {text!r} is not a host. Give a name or an address, as in data.example.com or 127.0.0.1:5000, "
            f"the path of a Unix socket, or {_EVERYTHING}."
        )

    def __str__(self) -> str:
        if self.port is None:
            return self.name
        return f"[{self.name}]:{self.port}" if ":" in self.name else f"{self.name}:{self.port}"


@dataclass(frozen=True)
class Access:
    """By default, nothing but the job's own processes and its own copy of the files."""

    hosts: tuple[Host, ...] = ()
    all_hosts: bool = False
    real_files: bool = False

    @classmethod
    def of(cls, network: Iterable[str], unshielded: bool) -> Access:
        """Each of ``network`` is one host, or several with commas between them."""
        words = [word.strip() for typed in network for word in typed.strip(", ").split(",")]
        hosts = tuple(Host.parse(word) for word in words if word.lower() != _EVERYTHING)
        if unshielded and hosts:
            raise BadInput(
                f"--unshielded opens all of the network, so --network {hosts[0]} would limit nothing. Leave one out."
            )
        return cls(hosts, unshielded or len(hosts) < len(words), unshielded)
