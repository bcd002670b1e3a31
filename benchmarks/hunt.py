"""How many raw DDP cells ``ddp-repro hunt`` tries an hour, start-up and shrinking included.

    python benchmarks/hunt.py [--minutes N]

It also counts the processor time of all processes, which gives the rate of two idle cores on a machine that is busy.
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

TARGET = 10_000
CORES = 2


def processor_seconds(root: psutil.Process) -> float:
    """Ranks that have ended are counted through the fork server, which has waited for them."""
    return sum(sum(process.cpu_times()[:4]) for process in (root, *root.children()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", default="5")
    raw_ddp = ["--only", "framework=torch", "strategy=ddp", "compile=none", "pipeline=none", "resume=none"]
    with tempfile.TemporaryDirectory() as folder:
        path, used = Path(folder, "hunt.json"), 0.0
        options = ["--minutes", parser.parse_args().minutes, "--backend", "gloo", "--json", path, *raw_ddp]
        hunt = psutil.Popen([sys.executable, "-m", "repro", "hunt", *options], stdout=subprocess.DEVNULL)
        while hunt.poll() is None:
            try:
                used = max(used, processor_seconds(hunt))
            except psutil.Error:
                break
            time.sleep(1)
        hunt.wait()
        found = json.loads(path.read_text())
    rate = found["tried"] / found["seconds"] * 3600
    print(f"{found['tried']} cells in {found['runs']} runs and {found['seconds']:.0f} s, on {psutil.cpu_count()} cores")
    print(f"{rate:.0f} cells an hour (target: at least {TARGET})")
    print(f"{found['tried'] / used * CORES * 3600:.0f} an hour of {CORES} cores' processor time")
    return int(rate < TARGET)


if __name__ == "__main__":
    sys.exit(main())
