"""What ``ddp-repro check`` costs on a real fine-tune, against the same steps unwatched.

    python benchmarks/check.py [--steps N] [--repeats N] [--batch N] [--tokens N]

It fine-tunes distilbert-base-uncased on two CPU ranks, and exits with 1 if a ratio is over its target. Time is the
whole command's. Memory is the peak, over the run, of the summed resident sets of all its processes.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time

import psutil

MODEL = "distilbert/distilbert-base-uncased"
TARGETS = {"time": 3.0, "memory": 2.0}


def fine_tune(options: argparse.Namespace) -> None:
    import torch
    from transformers import AutoModelForSequenceClassification

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    samples = 2 * options.batch * options.steps
    data = torch.utils.data.TensorDataset(
        torch.randint(1000, 30000, (samples, options.tokens)), torch.randint(0, 2, (samples,))
    )
    loader = torch.utils.data.DataLoader(data, options.batch, sampler=torch.utils.data.DistributedSampler(data))
    model = torch.nn.parallel.DistributedDataParallel(AutoModelForSequenceClassification.from_pretrained(MODEL).train())
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    for ids, labels in loader:
        optimizer.zero_grad()
        model(input_ids=ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def measure(command: list[str]) -> dict[str, float]:
    with tempfile.TemporaryFile("w+") as output:
        started, peak = time.perf_counter(), 0
        job = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env={**os.environ, "HF_HUB_OFFLINE": "1"})
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in [job, *job.children(recursive=True)]))
            time.sleep(0.05)
        if job.returncode:  # for check, anything but a match
            output.seek(0)
            sys.exit(f"{' '.join(command)} exited with {job.returncode}:\n{output.read()[-3000:]}")
        return {"time": time.perf_counter() - started, "memory": peak / 2**30}


def launch_command() -> list[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return [*torchrun, f"--master-port={port}", os.path.abspath(__file__), *sys.argv[1:]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("steps", 20), ("repeats", 3), ("batch", 8), ("tokens", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        fine_tune(options)
        return 0
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    print(f"{MODEL}: {options.steps} steps of {options.batch} x {options.tokens} tokens on each of 2 ranks")
    check = [sys.executable, "-m", "repro", "check", f"--steps={options.steps}", "--"]
    pairs = []
    for _ in range(options.repeats):
        plain, watched = measure(launch_command()), measure(check + launch_command())
        pairs.append((plain, watched))
        runs = (f"{run['time']:.1f} s, {run['memory']:.2f} GiB" for run in (plain, watched))
        print("unwatched {}; watched {}; load average {:.1f}".format(*runs, os.getloadavg()[0]), flush=True)
    ratios = {name: statistics.median(watched[name] / plain[name] for plain, watched in pairs) for name in TARGETS}
    for name, ratio in ratios.items():
        print(f"{name}: {ratio:.2f} times (target: at most {TARGETS[name]:g})")
    return int(any(ratios[name] > target for name, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
