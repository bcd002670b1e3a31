import bz2
import gzip
import io
import itertools
import json
import lzma
import re
import textwrap
import tracemalloc
import zipfile
import zlib
from pathlib import Path

import pytest

from repro import explain

LOGS = Path(__file__).with_name("logs")


def trace(*frames):
    lines = (f'  File "/opt/site-packages/{file}", line 9, in {name}\n    {code}\n' for file, name, code in frames)
    return "Traceback (most recent call last):\n" + "".join(lines)


BACKWARD = trace(("torch/autograd/__init__.py", "backward", "Variable._execution_engine.run_backward("))
INPLACE = (
    "RuntimeError: one of the variables needed for gradient computation has been modified by an inplace operation: "
)
CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [127.0.0.1]:27014.\n"
TIMED_OUT = "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 20000ms for recv operation to complete\n"
TEXTS = {
    "static-graph-accumulation": BACKWARD
    + "SystemError: <built-in method run_backward of torch._C._EngineBase object at 0x7f00> returned NULL without "
    "setting an error\n",
    "bagua-manual-optimization": trace(("overrides/base.py", "forward", "model.require_backward_grad_sync = False"))
    + "AttributeError: can't set attribute\n",
    "weight-stashing-inplace": BACKWARD + INPLACE + "[torch.FloatTensor [4, 2]], which is output 0 of TBackward\n",
    "checkpoint-ready-twice": BACKWARD + "RuntimeError: Expected to mark a variable ready only once. This error is\n",
    "bucket-view-detach": (LOGS / "bucket_view_detach.log").read_text(),
    "multi-optimizer-unused-parameters": (LOGS / "pl_gan_toggle.log").read_text(),
    "forward-on-one-rank": (LOGS / "rank0_eval.log").read_text(),
    "unused-parameters": (LOGS / "routed_experts.log").read_text(),
    "static-graph-changed": (LOGS / "static_graph_changes.log").read_text(),
    "uneven-inputs": (LOGS / "uneven_inputs.log").read_text(),
}


def each_line(template):
    return lambda text: "".join(template.format(line) + "\n" for line in text.splitlines()).encode()


def interleaved(text):
    """Ranks take turns, line by line, beside one that only lost its connection."""
    ranks = {"peer": [f"[rank7]: {line}" for line in (BACKWARD + CLOSED).splitlines()]}
    for line in text.splitlines():
        ranks.setdefault(line[:8] if line.startswith("[rank") else "", []).append(line)
    return "\n".join(filter(None, itertools.chain(*itertools.zip_longest(*ranks.values())))).encode()


def unlabelled(text):
    """As older releases of torch print it, with the ranks mixed."""
    return re.sub(rb"\[rank\d\]: ", b"", interleaved(text))


FORMS = {
    "plain": str.encode,
    "interleaved": interleaved,
    "unlabelled": unlabelled,
    "slurm": each_line(" 3: {}"),
    "tee": each_line("[default0]:{}"),
    "stamped": each_line("2026-01-02T03:04:05.678Z node-12: {}"),
    "logger": each_line("[12/25 04:03:19 ERROR train]: {}"),
    "quoted": each_line("> {}"),
    "colour": lambda text: re.sub(r"(\w+Error|File|reduction|line \d+)", "\x1b[1;35m\\1\x1b[0m", text).encode(),
    "crlf": each_line("{}\r"),
    "progress bar": each_line("Epoch 0: 40%|##  | 2/5\r{}"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip without its end": lambda text: gzip.compress(text.encode())[:-8],
    "gzip": lambda text: gzip.compress(text.encode()),
    "cut off": lambda text: text[text.index("Traceback") + 60 :].encode(),
    "wrapped": lambda text: "\n".join(textwrap.fill(line, 100) for line in text.splitlines()).encode(),
    "after noise": lambda text: b"step 1 loss 0.5 \xff\xfe\n" * 20000 + text.encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bug", TEXTS)
def test_the_right_bug_comes_first(bug, form):
    assert [found.id for found in explain.from_stream(io.BytesIO(FORMS[form](TEXTS[bug]))).bugs][:1] == [bug]


def test_the_first_failure_is_told_from_a_peer_that_printed_earlier():
    found = explain.from_stream(io.BytesIO(interleaved(TEXTS["unused-parameters"])))
    assert (found.first.rank, set(found.peers)) == (1, {0, 7})
    assert found.first.location.endswith("routed_experts_bad.py:46")


def test_a_message_alone_is_enough_and_lists_both_bugs_that_share_it():
    found = explain.from_text("Expected to have finished reduction\nin the prior iteration before starting a new one.")
    assert [bug.id for bug in found.bugs] == ["unused-parameters", "multi-optimizer-unused-parameters"]


@pytest.mark.parametrize(
    "text",
    [
        BACKWARD + "ZeroDivisionError: division by zero\n" + BACKWARD + CLOSED,
        BACKWARD + "KeyError: 'labels'\n" + BACKWARD + TIMED_OUT,
        BACKWARD + "AttributeError: can't set attribute\n",
        BACKWARD + CLOSED,
        "",
    ],
)
def test_an_unknown_error_gets_no_guess(text, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    status, output, _ = cli("explain", "--json", tmp_path / "found.json")
    assert status == 1
    assert output.startswith(("unknown error", "no known bug"))
    assert json.loads((tmp_path / "found.json").read_text())["bugs"] == []


class Endless(io.RawIOBase):
    def __init__(self, filler, megabytes, end):
        self.left, self.filler, self.end = megabytes * 16, (filler * (1 << 16))[: 1 << 16], end

    def read(self, size):
        self.left -= 1
        return self.filler if self.left > 0 else self.end if self.left == 0 else b""


@pytest.mark.parametrize(
    ("filler", "megabytes"),
    [(b"step 1 loss 0.5\n", 100), (b"no line break ", 100), (b"[rank1]: KeyError: 1 in 32 bytes\n", 0.25)],
)
def test_a_long_log_is_read_in_bounded_memory(filler, megabytes):
    stream = Endless(filler, megabytes, b"\n" + TEXTS["checkpoint-ready-twice"].encode())
    explain.from_text("warm up")
    tracemalloc.start()
    try:
        found, (_, peak) = explain.from_stream(stream), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found.bugs[0].id == "checkpoint-ready-twice"
    assert peak < 4 << 20


def test_the_command_gives_cause_fix_and_first_failure(cli, tmp_path):
    status, output, _ = cli("explain", LOGS / "routed_experts.log", "--json", tmp_path / "found.json")
    assert status == 0
    assert "ddp-repro fix unused-parameters -- LAUNCH COMMAND" in output
    assert "first failure  rank 1: RuntimeError" in output
    assert max(map(len, output.splitlines())) <= 80
    assert json.loads((tmp_path / "found.json").read_text())["bugs"][0] == "unused-parameters"


def test_a_missing_log_is_bad_input(cli):
    status, output, errors = cli("explain", "absent.log")
    assert (status, output) == (2, "")
    assert "cannot read 'absent.log'" in errors


def unfinished_gzip(text):
    """As a job leaves it that is killed while it writes."""
    packer = zlib.compressobj(wbits=31)
    return packer.compress(text.encode()) + packer.flush(zlib.Z_SYNC_FLUSH)


@pytest.mark.parametrize(
    "appended",
    [b"", bytes(4096), b"the job was cancelled\n", gzip.compress(b"again")],
    ids=["nothing", "zeros", "plain text", "another archive"],
)
def test_a_cut_off_archive_gives_the_cause_in_its_readable_part(appended, cli, tmp_path):
    log = "step 1 loss 0.5\n" * 5000 + TEXTS["checkpoint-ready-twice"] + "closing a worker\n" * 40
    (tmp_path / "job.log.gz").write_bytes(unfinished_gzip(log) + appended)
    status, output, _ = cli("explain", tmp_path / "job.log.gz", "--json", tmp_path / "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    assert (status, found["bugs"][0], found["cut_off"]) == (0, "checkpoint-ready-twice", True)
    assert output.startswith("This gzip file is cut off")


def test_only_a_whole_archive_is_said_to_hold_no_error(cli, tmp_path):
    (tmp_path / "cut.gz").write_bytes(unfinished_gzip(BACKWARD))
    (tmp_path / "whole.gz").write_bytes(gzip.compress(BACKWARD.encode()))
    assert "no known bug: the error may be in the part that is missing" in cli("explain", tmp_path / "cut.gz")[1]
    assert cli("explain", tmp_path / "whole.gz")[1].startswith("no known bug: found no error in this log")


def zipped(data):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("job.log", data)
    return file.getvalue()


@pytest.mark.parametrize(
    "pack",
    [lzma.compress, bz2.compress, zipped, lambda data: gzip.compress(gzip.compress(data))],
    ids=["xz", "bzip2", "zip", "gzip twice"],
)
def test_another_archive_is_refused_and_not_said_to_hold_no_error(pack, cli, tmp_path):
    (tmp_path / "job.log").write_bytes(pack(TEXTS["checkpoint-ready-twice"].encode()))
    status, output, errors = cli("explain", tmp_path / "job.log")
    assert (status, output, "this log is not text" in errors) == (2, "", True)


def test_a_log_in_another_encoding_is_still_text(cli, tmp_path):
    (tmp_path / "job.log").write_bytes("époque 1 terminée, précision 0.5\n".encode("latin-1") * 50)
    assert cli("explain", tmp_path / "job.log")[1].startswith("no known bug: found no error in this log")
