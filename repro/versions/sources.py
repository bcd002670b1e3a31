"""Where the user's packages come from, by uv's settings and pip's."""

from __future__ import annotations

import configparser
import os
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from ..core.errors import CannotRun
from .uv_tool import Uninstallable, cause, uv

_UV_INDEX_VARIABLES = ("UV_INDEX", "UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_EXTRA_INDEX_URL", "UV_NO_INDEX")


@dataclass(frozen=True)
class Sources:
    """``indexes`` and ``links`` are URLs. ``flags`` and ``settings`` tell uv what it would not find by itself."""

    indexes: tuple[str, ...]
    links: tuple[str, ...]
    certificate: str | None = None
    flags: tuple[str, ...] = ()
    settings: dict[str, str] = field(default_factory=dict, repr=False)


def _pip_files() -> list[Path]:
    """pip's files, weakest first. pip itself is missing from many environments, so it cannot be asked."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared = platformdirs.site_config_dir("pip", multipath=True).split(os.pathsep)
    user = [Path.home() / ".pip", Path.home() / ".config/pip", platformdirs.user_config_path("pip")]
    folders = [*map(Path, shared), Path("/etc"), *([] if named and os.path.exists(named) else user), Path(sys.prefix)]
    return [folder / "pip.conf" for folder in folders] + ([Path(named)] if named else [])


def _pip_settings() -> dict[str, str]:
    sections: dict[str, dict[str, str]] = {"global": {}, "install": {}}
    for file in _pip_files():
        parser = configparser.RawConfigParser()
        try:
            parser.read(file)
        except (configparser.Error, UnicodeError) as error:
            raise CannotRun(f"cannot read pip's settings in {file} ({type(error).__name__}). Correct it.") from None
        for name in sections.keys() & parser.sections():
            sections[name].update(parser.items(name))
    weakest_first = [*sections["global"].items(), *sections["install"].items()]
    for name, value in os.environ.items():
        if name.startswith("PIP_"):
            weakest_first.append((name.removeprefix("PIP_").lower(), value))
    return {name.replace("_", "-"): value for name, value in weakest_first if value}


def _uv_settings(*flags: str, settings: dict[str, None] | None = None) -> dict[str, list[str]]:
    """The index options that uv would write at the top of a lock file."""
    emit = ("--emit-index-url", "--emit-find-links", "--no-header", "--offline", "--no-cache")
    try:
        lines = uv("pip", "compile", os.devnull, "--python", sys.executable, *emit, *flags, settings=settings)
    except Uninstallable as error:
        raise CannotRun(f"uv's settings do not work. Correct them. {cause(str(error))}") from None
    options: dict[str, list[str]] = {"index-url": [], "extra-index-url": [], "find-links": []}
    for name, value in re.findall(r"^--([a-z-]+) (.+)$", lines, re.MULTILINE):
        options.setdefault(name, []).append(value)
    return options


def _url(location: str) -> str:
    return location if re.match(r"\w+:/", location) else Path(location).expanduser().absolute().as_uri()


def _urls(locations: Iterable[str]) -> list[str]:
    return list(map(_url, locations))


def _may_exist(link: str) -> bool:
    """pip passes over a folder that is not there, and uv would stop."""
    return "://" in link or Path(link).expanduser().exists()


def _is_on(value: str | None) -> bool:
    return (value or "").lower() in ("1", "true", "yes", "on")


def configured() -> Sources:
    """All the sources that either tool names. Where both name a main index, uv's counts."""
    own, pip = _uv_settings(), _pip_settings()
    built_in = _uv_settings("--no-config", settings=dict.fromkeys((*_UV_INDEX_VARIABLES, "UV_FIND_LINKS")))
    main, extra, links = own["index-url"], own["extra-index-url"], _urls(own["find-links"])
    flags: list[str] = []
    settings: dict[str, str] = {}  # an address may hold a password, which a command line would show
    uv_chose = main != built_in["index-url"]

    if not main or _is_on(os.environ.get("UV_NO_INDEX")) or (_is_on(pip.get("no-index")) and not (uv_chose or extra)):
        main, extra = [], []
        flags.append("--no-index")
    else:
        if not uv_chose and "index-url" in pip:
            main = [_url(pip["index-url"])]
            settings["UV_DEFAULT_INDEX"] = main[0]
        if added := _urls(pip.get("extra-index-url", "").split()):
            # The main index goes before them: a copy without a date would hide the same file with one.
            before = os.environ.get("UV_EXTRA_INDEX_URL", "").split()
            settings["UV_EXTRA_INDEX_URL"] = " ".join([*before, *main, *added])
            # pip's extra indexes add releases. By default uv would let them hide those of the main index.
            strategy = "unsafe-first-match" if extra else "unsafe-best-match"
            settings["UV_INDEX_STRATEGY"] = os.environ.get("UV_INDEX_STRATEGY", strategy)
            extra = [*extra, *added]
    if added := _urls(filter(_may_exist, pip.get("find-links", "").split())):
        links += added
        settings["UV_FIND_LINKS"] = ",".join(links)
    certificate = os.environ.get("SSL_CERT_FILE") or pip.get("cert")
    if certificate:
        settings["SSL_CERT_FILE"] = certificate
    indexes = tuple(dict.fromkeys(_url(url).rstrip("/") for url in (*extra, *main)))
    return Sources(indexes, tuple(dict.fromkeys(links)), certificate, tuple(flags), settings)
