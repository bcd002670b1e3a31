"""A package index on loopback, filled with tiny wheels. Nothing in this folder reaches another index by default."""

import hashlib
import http.server
import json
import os
import sys
import threading
import zipfile
from dataclasses import dataclass

import pytest
from toy_releases import CODE, TEST

from repro import cli
from repro.versions.cache import Cache


def build_wheel(folder, name, version, code="", requires=(), python=None, padding=0, tag="py3-none-any"):
    folder.mkdir(parents=True, exist_ok=True)
    module, info = name.replace("-", "_"), f"{name.replace('-', '_')}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {each}" for each in requires] + ([f"Requires-Python: {python}"] if python else [])
    files = {
        f"{module}/__init__.py": f"VERSION = {version!r}\n{code}\n",
        f"{module}/padding": os.urandom(padding),
        f"{info}/METADATA": "\n".join(metadata) + "\n",
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{info}/RECORD"))
    path = folder / f"{module}-{version}-{tag}.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, content in files.items():
            wheel.writestr(file, content)
    return path


class ToyIndex:
    """``status`` maps the end of a path to the HTTP error that it gets. ``login`` is a required Authorization."""

    def __init__(self, folder):
        self.folder, self.projects, self.metadata, self.status, self.login = folder, {}, {}, {}, None
        index = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                status, kind, body = index.answer(self.path, self.headers["Authorization"])
                self.send_response(status)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("Cache-Control", "no-cache")
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        self.server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}/simple"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def answer(self, path, login):
        if self.login and login != self.login:
            return 401, "text/plain", b""
        for ending, status in self.status.items():
            if path.endswith(ending):
                return status, "text/plain", b""
        name = path.strip("/").rpartition("/")[2]
        if name in self.projects:
            page = {"meta": {"api-version": "1.1"}, "name": name, "files": self.projects[name]}
            return 200, "application/vnd.pypi.simple.v1+json", json.dumps(page).encode()
        if name.endswith(".metadata"):
            return 200, "text/plain", self.metadata[name]
        if (self.folder / name).is_file():
            return 200, "application/octet-stream", (self.folder / name).read_bytes()
        return 404, "text/plain", b""

    def publish(self, name, version, code="", *, date="2025-01-01", yanked=False, **wheel):
        path = build_wheel(self.folder, name, version, code, **wheel)
        with zipfile.ZipFile(path) as archive:
            metadata = next(file for file in archive.namelist() if file.endswith("METADATA"))
            self.metadata[f"{path.name}.metadata"] = archive.read(metadata)
        hashes = {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
        file = {"filename": path.name, "url": f"/files/{path.name}", "hashes": hashes, "size": path.stat().st_size}
        file |= {"yanked": yanked, "requires-python": wheel.get("python"), "core-metadata": True}
        self.projects.setdefault(name, []).append(file | ({"upload-time": f"{date}T12:00:00Z"} if date else {}))
        return path

    def close(self):
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture(autouse=True)
def own_cache(request, tmp_path, monkeypatch):
    """A cache of the test's own, and none of the machine's index settings. Real stacks keep both."""
    if request.node.get_closest_marker("stacks"):
        return None
    for name in list(os.environ):
        if name.startswith(("PIP_", "UV_", "DDP_REPRO_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("UV_NO_CONFIG", "1")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("DDP_REPRO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.chdir(tmp_path)
    return Cache.configured()


@pytest.fixture
def index(own_cache, tmp_path, monkeypatch):
    toy = ToyIndex(tmp_path / "published")
    monkeypatch.setenv("UV_DEFAULT_INDEX", toy.url)
    yield toy
    toy.close()


@pytest.fixture
def wheel():
    return build_wheel


@dataclass
class Ran:
    """``out`` and ``err`` are unwrapped, so that a test need not know where lines break."""

    status: int
    out: str
    err: str
    json: dict


@pytest.fixture
def command(tmp_path, capsys):
    def run(name, *arguments):
        result = tmp_path / "result.json"
        result.unlink(missing_ok=True)
        try:
            status = cli.main([name, "--json", str(result), *map(str, arguments)])
        except SystemExit as usage:
            status = usage.code
        out, err = (" ".join(text.split()) for text in capsys.readouterr())
        return Ran(status, out, err, json.loads(result.read_text()) if result.exists() else {})

    return run


@pytest.fixture
def publish(index):
    """Publishes toy 1.0, 1.1, ..., a month apart, one for each letter of CODE or each piece of code."""

    def run(releases, **wheel):
        return [
            index.publish("toy", f"1.{minor}", CODE.get(code, code), date=f"2025-{minor + 1:02}-01", **wheel)
            for minor, code in enumerate(releases)
        ]

    return run


@pytest.fixture
def search(command):
    def run(good, bad, *options, test=TEST):
        return command("bisect", "toy", "--good", good, "--bad", bad, "--confirm", 1, *options, *test)

    return run
