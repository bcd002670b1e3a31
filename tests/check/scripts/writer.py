"""Overwrites, moves and deletes the files in the folder that it is given, and checks that it sees its own changes."""

import io
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from sqlite3 import dbapi2

import numpy
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

folder = Path(sys.argv[1])
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 2))
if torch.distributed.get_rank() == 0:
    logging.basicConfig(filename="train.log")
    logging.warning("appended")
    assert Path("train.log").read_text().startswith("precious")
    torch.serialization.save(model.state_dict(), folder / "last.ckpt")
    torch.save({"step": 1}, "new.tmp")
    os.replace("new.tmp", folder / "best.ckpt")
    assert torch.load(folder / "best.ckpt") == {"step": 1}
    save_file({"a": torch.ones(1)}, folder / "model.safetensors")
    assert load_file(folder / "model.safetensors")["a"].item() == 1
    numpy.save(folder / "scores.npy", numpy.ones(2))
    (folder / "link").write_text("through a link")
    dbapi2.connect(folder / "runs.db").execute("create table runs (x)").connection.commit()
    dbapi2.connect(f"file:{folder}/runs.db?mode=rw", uri=True).execute("drop table runs").connection.commit()
    io.FileIO(folder / "notes.txt", "w").close()
    assert (folder / "notes.txt").stat().st_size == 0
    numpy.memmap(folder / "table.bin", mode="r+")[:] = 0
    torch.from_file(str(folder / "mapped.bin"), shared=True, size=8, dtype=torch.uint8).zero_()
    assert (folder / "mapped.bin").read_bytes() == bytes(8)
    os.makedirs("linking")
    os.symlink("../train.log", "linking/log")
    shutil.copytree("linking", "linking too", symlinks=True)
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
        torch.jit.save(torch.jit.trace(torch.nn.Tanh(), torch.ones(1)), folder / "traced.pt")
        assert torch.jit.load(folder / "traced.pt")(torch.zeros(1)) == 0
    torch.distributed.FileStore(str(folder / "store"), 2).set("left", "behind")
    os.symlink(folder / "run7", "latest")
    os.remove("latest/old.pt")
    assert os.listdir(folder / "run7") == []
    os.link(folder / "linked.pt", "second name")
    Path("second name").write_text("through a hard link")
    with open(folder / "private.key") as key:
        os.fchmod(key.fileno(), 0o400)
        os.utime(key.fileno(), (1, 1))
    handle = os.open(folder, os.O_RDONLY)
    os.unlink("stale.pt", dir_fd=handle)
    assert "stale.pt" not in os.listdir(handle)
    os.makedirs("new/deeper")
    Tokenizer(models.WordLevel({"word": 0}, "word")).save("new/deeper/tokenizer.json")
    dcp.save({"a": torch.ones(2)}, checkpoint_id="new/sharded", no_dist=True)
    Path("new/deeper/fetched.py").write_text("ANSWER = 42")
    sys.path.append("new/deeper")
    assert __import__("fetched").ANSWER == 42
    os.chdir("new")
    assert Path.cwd().name == "new"
    assert Path("../train.log").exists()
    assert sorted(os.listdir()) == ["deeper", "sharded"]
    os.chdir("..")
    os.rename(folder / "previous", folder / "archive")
    assert os.listdir(folder / "archive") == ["kept.ckpt"]
    shutil.rmtree(folder / "old")
    assert not (folder / "old").exists()
    (folder / "old").mkdir()
    shutil.copy2("train.log", folder / "old")
    assert [path.name for path in (folder / "old").iterdir()] == ["train.log"]
    with tempfile.NamedTemporaryFile(dir=folder) as draft:
        draft.write(b"draft")
    subprocess.run("echo made > here; ls deeper", shell=True, check=True, cwd="new")
    assert Path("new/here").read_text() == "made\n"
    subprocess.run(f"echo lost > train.log; rm -r '{folder}'/*", shell=True, check=True)
    assert list(folder.iterdir()) == []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    optimizer.zero_grad()
    model(torch.randn(4, 8)).pow(2).mean().backward()
    optimizer.step()
