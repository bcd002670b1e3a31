"""The files that one page of an index (PEP 503, 691 and 700), or one folder of find-links, offers."""

from __future__ import annotations

import json
import ssl
import urllib.parse
import urllib.request
import warnings
from dataclasses import dataclass
from pathlib import Path

import pypi_simple
import requests
from requests.adapters import HTTPAdapter, Retry

from ..core.errors import CannotRun
from .uv_tool import without_passwords

TIMEOUT = 30  # seconds of silence, as uv allows
# Enough to outlast a hiccup of a mirror. A real outage should stop a search within seconds.
_RETRY = Retry(total=2, backoff_factor=0.3, status_forcelist=(408, 429, *range(500, 600)), raise_on_status=False)


@dataclass(frozen=True)
class Listed:
    """A file in the index's own words. What the index leaves out is empty."""

    filename: str
    requires_python: str = ""
    upload_time: str = ""
    yanked: bool = False


def local_path(url: str) -> Path | None:
    parts = urllib.parse.urlsplit(url)
    return Path(urllib.request.url2pathname(parts.path)) if parts.scheme == "file" else None


def unreachable(url: str, why: object) -> CannotRun:
    return CannotRun(
        without_passwords(f"cannot reach the package index at {url}: {why}. ")
        + "Check the network, and the index in uv's and pip's settings."
    )


def read(url: str, certificate: str | None, *, extra: bool = False) -> list[Listed]:
    """Empty if there is no such page. ``extra`` says that it is on an index other than the main one."""
    try:
        with warnings.catch_warnings():
            # A later minor version of the API only adds fields.
            warnings.simplefilter("ignore", pypi_simple.UnexpectedRepoVersionWarning)
            path = local_path(url)
            return _on_disk(path) if path else _on_server(url, certificate, extra)
    except requests.ConnectionError as error:
        raise unreachable(url, getattr(error.args[0], "reason", error)) from None
    except (requests.RequestException, pypi_simple.UnsupportedRepoVersionError) as error:
        raise unreachable(url, error) from None
    except ValueError:
        raise unreachable(url, "its answer is not a list of files") from None


def _on_disk(path: Path) -> list[Listed]:
    if path.is_dir():
        return [Listed(file.name) for file in path.iterdir()]
    return _from_html(path.read_bytes()) if path.is_file() else []


def _on_server(url: str, certificate: str | None, extra: bool) -> list[Listed]:
    response = _get(url, certificate)
    # An extra index on a storage bucket, as PyTorch's is, answers 403 for a package that it lacks.
    if response.status_code == 404 or (response.status_code == 403 and extra):
        return []
    response.raise_for_status()
    if "json" in response.headers.get("Content-Type", ""):
        return _from_json(response.content)
    return _from_html(response.content)


def _get(url: str, certificate: str | None) -> requests.Response:
    parts = urllib.parse.urlsplit(url)
    login = None
    if parts.username:  # left to itself, requests would prefer .netrc to the URL
        login = urllib.parse.unquote_to_bytes(parts.username), urllib.parse.unquote_to_bytes(parts.password or "")
    # A company's own authority is in the system's store, and not in the one that requests brings.
    system = ssl.get_default_verify_paths()
    with requests.Session() as session:
        session.mount(f"{parts.scheme}://", HTTPAdapter(max_retries=_RETRY))
        return session.get(
            url,
            headers={"Accept": pypi_simple.ACCEPT_JSON_PREFERRED},
            auth=requests.auth.HTTPBasicAuth(*login) if login else None,
            verify=certificate or system.cafile or system.capath or True,
            timeout=TIMEOUT,
        )


def _from_json(page: bytes) -> list[Listed]:
    files = []
    for file in pypi_simple.ProjectPage.from_json_data(json.loads(page)).packages:
        files.append(Listed(file.filename, file.requires_python or "", str(file.upload_time or ""), file.is_yanked))
    return files


def _from_html(page: bytes) -> list[Listed]:
    """From the bare links: ``ProjectPage`` drops ``data-upload-time``, by which mirrors date their files."""
    files = []
    for link in pypi_simple.RepositoryPage.from_html(page).links:
        filename = urllib.parse.unquote(urllib.parse.urlsplit(link.url).path.rpartition("/")[2])
        requires_python = link.get_str_attrib("data-requires-python") or ""
        upload_time = link.get_str_attrib("data-upload-time") or ""
        files.append(Listed(filename, requires_python, upload_time, "data-yanked" in link.attrs))
    return files
