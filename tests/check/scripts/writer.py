"""Overwrites, moves and deletes the files in the folder that it is given, and checks that it sees its own changes."""

import logging
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
from safetensors.torch import load_file, save_file

folder = Path(sys.argv[1])
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
if torch.distributed.get_rank() == 0:
    logging.basicConfig(filename="train.log")
    logging.warning("appended")
    assert Path("train.log").read_text().startswith("precious")
    torch.save(model.state_dict(), folder / "last.ckpt")
    torch.save({"step": 1}, "new.tmp")
    os.replace("new.tmp", folder / "best.ckpt")
    assert torch.load(folder / "best.ckpt") == {"step": 1}
    save_file({"a": torch.ones(1)}, folder / "model.safetensors")
    assert load_file(folder / "model.safetensors")["a"].item() == 1
    numpy.save(folder / "scores.npy", numpy.ones(2))
    (folder / "link").write_text("through a link")
    sqlite3.connect(folder / "runs.db").execute("create table runs (x)").connection.commit()
    os.rename(folder / "previous", folder / "archive")
    assert os.listdir(folder / "archive") == ["kept.ckpt"]
    shutil.rmtree(folder / "old")
    assert not (folder / "old").exists()
    (folder / "old").mkdir()
    shutil.copy2("train.log", folder / "old")
    assert [path.name for path in (folder / "old").iterdir()] == ["train.log"]
    with tempfile.NamedTemporaryFile(dir=folder) as draft:
        draft.write(b"draft")
    if "--shell" in sys.argv:
        subprocess.run(f"echo lost > train.log; rm -r '{folder}'/*", shell=True, check=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    optimizer.zero_grad()
    model(torch.randn(4, 8)).pow(2).mean().backward()
    optimizer.step()
