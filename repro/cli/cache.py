"""``ddp-repro cache``: list or clear the cached environments."""

from __future__ import annotations

import argparse
import datetime

from ..core.text import printable
from ..versions.cache import GB, Cache, disk_usage
from .files import add_json_option, write_json
from .streams import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "DDP_REPRO_CACHE moves the cache, and DDP_REPRO_CACHE_GB sets its limit."
    parser.add_argument(
        "--clear", action="store_true", help="remove the environments, downloads and logs that no command is using"
    )
    add_json_option(parser)


def run(options: argparse.Namespace) -> int:
    cache = Cache.configured()
    if options.clear and cache.root.exists():
        before = cache.size()
        cache.clear(say)
        print(f"freed {(before - cache.size()) / GB:.1f} GB")
    entries = []
    for stack in reversed(cache.stacks()):
        used = datetime.datetime.fromtimestamp(stack.used).isoformat(" ", "minutes")
        size, in_use = disk_usage(stack.folder), cache.in_use(stack)
        line = f"{stack.folder.name}  {size / GB:4.1f} GB  {used}  Python {stack.python:<7}  {stack.title}"
        print(printable(line) + (" (in use)" if in_use else ""))
        entries.append(
            {
                "folder": str(stack.folder),
                "python": stack.python,
                "packages": stack.packages,
                "bytes": size,
                "used": used,
                "in_use": in_use,
            }
        )
    size = cache.size()
    count = f"{len(entries)} {'environment' if len(entries) == 1 else 'environments'}"
    print(printable(f"{count} in {cache.root}: {size / GB:.1f} of {cache.limit / GB:g} GB, counting shared files once"))
    whole = {"kind": "cache", "folder": str(cache.root), "bytes": size, "limit": cache.limit}
    write_json(options.json, {**whole, "environments": entries})
    return 0
