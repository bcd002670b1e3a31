"""The releases of a package, read from the user's indexes (PEP 503, 691 and 700) and find-links."""

from __future__ import annotations

import base64
import contextlib
import datetime
import http.client
import json
import netrc
import os
import re
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from ..errors import BadInput, CannotRun
from .sources import Sources, configured
from .uv_tool import without_passwords

TIMEOUT = 30
TRIES = 3
_ACCEPT = "application/vnd.pypi.simple.v1+json, text/html;q=0.1"


@dataclass(frozen=True)
class File:
    """A wheel, or a source archive, which has no ``tags``."""

    tags: frozenset[Tag]
    requires_python: SpecifierSet
    date: datetime.date | None
    yanked: bool


@dataclass(frozen=True)
class Release:
    """Builds that differ only in a local version, such as ``+cpu``, are one release."""

    package: str
    version: Version
    files: tuple[File, ...]

    @property
    def date(self) -> datetime.date | None:
        return min((file.date for file in self.files if file.date), default=None)

    @property
    def yanked(self) -> bool:
        return all(file.yanked for file in self.files)

    @property
    def pin(self) -> str:
        return f"{self.package}=={self.version}"


class _Anchors(HTMLParser):
    """An HTML page's links, in the shape of the JSON API."""

    def __init__(self, page: str) -> None:
        super().__init__()
        self.files: list[dict[str, Any]] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        if tag == "a":
            path = urllib.parse.urlsplit(given.get("href") or "").path
            details = {name: given.get(f"data-{name}") for name in ("requires-python", "upload-time")}
            name = urllib.parse.unquote(path.rpartition("/")[2])
            self.files.append({"filename": name, "yanked": "data-yanked" in given, **details})


def _request(url: str) -> urllib.request.Request:
    parts = urllib.parse.urlsplit(url)
    request = urllib.request.Request(parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl())
    request.add_header("Accept", _ACCEPT)
    login = urllib.parse.unquote(f"{parts.username}:{parts.password or ''}") if parts.username else None
    if login is None:
        with contextlib.suppress(OSError, netrc.NetrcParseError):
            if entry := netrc.netrc(os.environ.get("NETRC")).authenticators(parts.hostname or ""):
                login = f"{entry[0]}:{entry[2]}"
    if login:
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(login.encode()).decode()}")
    return request


def _download(url: str, certificate: str | None) -> list[dict[str, Any]]:
    context = ssl.create_default_context(cafile=certificate) if url.startswith("https:") else None
    with urllib.request.urlopen(_request(url), timeout=TIMEOUT, context=context) as response:
        page = response.read().decode(errors="replace")
        return json.loads(page)["files"] if "json" in response.headers.get_content_type() else _Anchors(page).files


def _local(url: str) -> Path | None:
    parts = urllib.parse.urlsplit(url)
    return Path(urllib.request.url2pathname(parts.path)) if parts.scheme == "file" else None


def _unreachable(url: str, why: object) -> CannotRun:
    return CannotRun(
        without_passwords(f"cannot reach the package index at {url}: {why}. ")
        + "Check the network, and the index in uv's and pip's settings."
    )


def _describe(entry: Mapping[str, Any]) -> tuple[str, Version, File] | None:
    filename = str(entry.get("filename"))
    tags: frozenset[Tag] = frozenset()
    try:
        if filename.endswith(".whl"):
            name, version, _, tags = parse_wheel_filename(filename)
        else:
            name, version = parse_sdist_filename(filename)
    except ValueError:  # an egg, a signature, a link to somewhere else
        return None
    try:
        pythons = SpecifierSet(entry.get("requires-python") or "")
    except InvalidSpecifier:  # old releases say such things as ">=3.6.*"
        pythons = SpecifierSet()
    try:
        date = datetime.date.fromisoformat(str(entry.get("upload-time"))[:10])
    except ValueError:
        date = None
    return name, Version(version.public), File(tags, pythons, date, bool(entry.get("yanked")))


class Index:
    """All the configured sources as one. Each package's page is read once."""

    def __init__(self, sources: Sources | None = None) -> None:
        self.sources = sources or configured()
        self._known: dict[str, tuple[Release, ...]] = {}

    def releases(self, package: str) -> tuple[Release, ...]:
        """Oldest version first. Empty for a package that no source has."""
        name = canonicalize_name(package)
        if name not in self._known:
            files = defaultdict(list)
            for described in map(_describe, self._entries(name)):
                if described and described[0] == name:
                    files[described[1]].append(described[2])
            self._known[name] = tuple(Release(name, version, tuple(files[version])) for version in sorted(files))
        return self._known[name]

    def require(self, package: str) -> tuple[Release, ...]:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]*[A-Za-z0-9])?", package):
            raise BadInput(f"{package[:80]!r} is not a package name. Give the name alone, such as torch.")
        if releases := self.releases(package):
            return releases
        places = without_passwords(", ".join((*self.sources.indexes, *self.sources.links))) or "no index"
        raise BadInput(f"unknown package {package!r}: it has no release in {places}. Check the name and the index.")

    def release(self, package: str, version: str) -> Release:
        releases = self.require(package)
        try:
            wanted = Version(Version(version).public)
        except InvalidVersion:
            raise BadInput(f"{version[:80]!r} is not a version. Give one such as {releases[-1].version}.") from None
        for release in releases:
            if release.version == wanted:
                return release
        place = sum(release.version < wanted for release in releases)
        nearest = ", ".join(str(release.version) for release in releases[max(place - 2, 0) : place + 2])
        raise BadInput(f"unknown version: the index has no {package} {version}. The nearest releases: {nearest}.")

    def _entries(self, name: str) -> Iterator[dict[str, Any]]:
        folders = [_local(index) for index in self.sources.indexes]
        if folders and not any(folder is None or folder.is_dir() for folder in folders):
            raise _unreachable(self.sources.indexes[-1], "no such folder")
        for index, folder in zip(self.sources.indexes, folders):
            if folder is None:
                yield from self._page(f"{index}/{name}/")
            elif (folder / name / "index.html").is_file():
                yield from self._page(f"{index}/{name}/index.html")
        for link in self.sources.links:
            yield from self._page(link)

    def _page(self, url: str) -> list[dict[str, Any]]:
        if path := _local(url):
            if path.is_dir():
                return [{"filename": file.name} for file in path.iterdir()]
            return _Anchors(path.read_text(errors="replace")).files if path.is_file() else []
        for attempt in range(TRIES):
            time.sleep(attempt * 0.3)
            why: object
            try:
                return _download(url, self.sources.certificate)
            except urllib.error.HTTPError as error:
                error.close()
                # An extra index on a storage bucket, as PyTorch's is, answers 403 for a package that it lacks.
                if error.code == 404 or (error.code == 403 and url.startswith(self.sources.indexes[:-1])):
                    return []
                why = error
            except (OSError, http.client.HTTPException) as error:
                why = getattr(error, "reason", error)
            except (ValueError, KeyError, TypeError):
                why = "its answer is not a list of files"
        raise _unreachable(url, why)
