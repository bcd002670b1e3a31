"""What ``ddp-repro check`` costs, against the same steps unwatched.

    python benchmarks/check.py [distilbert | small-tensors | long] [--steps N] [--repeats N] [--batch N] [--tokens N]

On two CPU ranks, it fine-tunes distilbert-base-uncased for 20 steps, trains 400 small tensors for 200, or trains 6 for
2,000. It exits with 1 if a ratio is over its target. Time is the whole command's, on the clock and on the processors.
Memory is the peak, over the run, of the summed resident sets of all its processes.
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
from pathlib import Path

import psutil

MODEL = "distilbert/distilbert-base-uncased"
SMALL = {"processor time": 2.0, "memory": 2.0}
TARGETS = {"distilbert": {"time": 1.5, "memory": 1.2}, "small-tensors": SMALL, "long": SMALL}
STEPS = {"distilbert": 20, "small-tensors": 200, "long": 2000}
LAYERS = {"small-tensors": 200, "long": 3}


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


def train_small_tensors(options: argparse.Namespace) -> None:
    import torch

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(torch.distributed.get_rank())

    class Deep(torch.nn.ModuleList):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            for layer in self:
                x = x + layer(x).tanh() / len(self)
            return x

    model = torch.nn.parallel.DistributedDataParallel(
        Deep(torch.nn.Linear(32, 32) for _ in range(LAYERS[options.workload]))
    )
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(options.steps):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(torch.randn(options.batch, 32)), torch.randn(options.batch, 32)).backward()
        optimizer.step()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def measure(command: list[str], folder: str | None = None) -> dict[str, float]:
    """The ranks are killed and never waited for, so their processor time is read while they run."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryDirectory() as home:
        started, peak, own_peak, scratch, seconds = time.perf_counter(), 0, 0, 0, {}
        variables = {**os.environ, "HF_HUB_OFFLINE": "1", "TMPDIR": home}
        job = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=variables, cwd=folder)
        while job.poll() is None:
            with contextlib.suppress(psutil.Error, OSError):
                processes = [job, *job.children(recursive=True)]
                for process in processes:
                    seconds[process.pid] = sum(process.cpu_times()[:2])
                peak = max(peak, sum(process.memory_info().rss for process in processes))
                own_peak = max(own_peak, job.memory_info().rss)
                scratch = max(scratch, sum(path.stat().st_size for path in Path(home).glob("ddp-*/[0-9]*")))
            time.sleep(0.05)
        if job.returncode:  # for check, anything but a match
            output.seek(0)
            sys.exit(f"{' '.join(command)} exited with {job.returncode}:\n{output.read()[-3000:]}")
        return {
            "time": time.perf_counter() - started,
            "processor time": sum(seconds.values()),
            "its first process": seconds[job.pid],
            "memory": peak / 2**20,
            "memory of its first process": own_peak / 2**20,
            "scratch": scratch / 2**20,
        }


def describe(run: dict[str, float]) -> str:
    return (
        "{time:.1f} s, {processor time:.1f} s of processor time and {memory:.0f} MiB (the first process: "
        "{its first process:.1f} s and {memory of its first process:.0f} MiB), {scratch:.0f} MiB of records"
    ).format_map(run)


def launch_command(script: str = __file__) -> list[str]:
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    return [*torchrun, f"--master-port={port}", os.path.abspath(script), *sys.argv[1:]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", choices=TARGETS, default="distilbert")
    for name, default in (("steps", 0), ("repeats", 5), ("batch", 8), ("tokens", 64)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    options.steps = options.steps or STEPS[options.workload]
    if "TORCHELASTIC_RUN_ID" in os.environ:
        (fine_tune if options.workload == "distilbert" else train_small_tensors)(options)
        return 0
    if options.workload == "distilbert":
        from huggingface_hub import snapshot_download

        snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    print(f"{options.workload}: {options.steps} steps of {options.batch} samples on each of 2 ranks")
    check = [sys.executable, "-m", "repro", "check", f"--steps={options.steps}", "--"]
    pairs = []
    for _ in range(options.repeats):
        plain, watched = measure(launch_command()), measure(check + launch_command())
        pairs.append((plain, watched))
        print(f"unwatched {describe(plain)}\nwatched {describe(watched)}")
        print(f"load average {os.getloadavg()[0]:.1f}", flush=True)
    missed = False
    for name, target in TARGETS[options.workload].items():
        ratio = statistics.median(watched[name] / plain[name] for plain, watched in pairs)
        print(f"{name}: {ratio:.2f} times (target: at most {target:g})")
        missed = missed or ratio > target
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
