"""What ``ddp-repro check-resume`` costs, against its two launches unwatched.

    python benchmarks/check_resume.py [distilbert | tiny] [--repeats N]

On two CPU ranks, the job saves after step 5. Unwatched, one launch ends after step 10, and another resumes from the
checkpoint and ends there too. Watched, the job has steps to spare. It exits with 1 if the ratio is over its target.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
from typing import Any

from check import MODEL, launch_command, measure

TARGET = 1.25
SAVE_AT, COMPARED_UNTIL, LAST = 5, 10, 40
BATCH, TOKENS = 8, 64


def train(options: argparse.Namespace) -> None:
    import torch

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)
    samples = 2 * BATCH * LAST
    data = torch.utils.data.TensorDataset(torch.randint(1000, 30000, (samples, TOKENS)), torch.randint(2, (samples,)))
    loader = torch.utils.data.DataLoader(data, BATCH, sampler=torch.utils.data.DistributedSampler(data))
    net: Any = torch.nn.Sequential(torch.nn.EmbeddingBag(30000, 4), torch.nn.Linear(4, 2))
    if options.workload == "distilbert":
        from transformers import AutoModelForSequenceClassification

        net = AutoModelForSequenceClassification.from_pretrained(MODEL).train()
    model, optimizer, done = (
        torch.nn.parallel.DistributedDataParallel(net),
        torch.optim.AdamW(net.parameters(), 2e-5),
        0,
    )
    if os.path.exists("last.pt"):
        weights, state, done = torch.load("last.pt")
        net.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step, (ids, labels) in zip(range(1, options.until + 1), loader):
        if step > done:
            output = model(ids)
            torch.nn.functional.cross_entropy(getattr(output, "logits", output), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        if step == SAVE_AT > done and torch.distributed.get_rank() == 0:
            torch.save([net.state_dict(), optimizer.state_dict(), step], "last.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def seconds(*commands: list[str]) -> float:
    """One after the other, in an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        return sum(measure(command, folder)["time"] for command in commands)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", nargs="?", choices=("distilbert", "tiny"), default="distilbert")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--until", type=int, default=LAST, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "TORCHELASTIC_RUN_ID" in os.environ:
        train(options)
        return 0
    if options.workload == "distilbert":
        from huggingface_hub import snapshot_download

        snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"])
    ratios = []
    for _ in range(options.repeats):
        plain = seconds(*([*launch_command(__file__), f"--until={COMPARED_UNTIL}"] for _ in range(2)))
        watched = seconds([sys.executable, "-m", "repro", "check-resume", "--", *launch_command(__file__)])
        ratios.append(watched / plain)
        print(f"unwatched {plain:.1f} s, watched {watched:.1f} s, load average {os.getloadavg()[0]:.1f}", flush=True)
    print(f"time: {statistics.median(ratios):.2f} times (target: at most {TARGET:g})")
    return int(statistics.median(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
