"""Faults in the data that the watched batches do not show, on real ranks."""

import socket
from typing import NamedTuple

import pytest


class Feed(NamedTuple):
    bug: str
    line: str
    advice: str
    status: int = 1
    has_a_cure: bool = True


FEEDS = {
    "shifted": Feed("unsharded-data", "model(x)", "seed + rank", has_a_cure=False),
    "shifted_far": Feed("unsharded-data", "model(x)", "seed + rank"),
    "long_epoch": Feed("sampler-epoch-not-set", "DataLoader(", "set_epoch"),
    "endless": Feed("sampler-epoch-not-set", "DataLoader(", "set_epoch"),
    "rebuilt": Feed("sampler-epoch-not-set", "DataLoader(", "set_epoch"),
    "cycled": Feed("sampler-epoch-not-set", "DataLoader(", "Replace itertools.cycle", has_a_cure=False),
    "split": Feed("split-differs-across-ranks", "random_split(", "one seed"),
    "sliced_files": Feed("unsharded-data", "DataLoader(Files", "same seed"),
    "sliced_batches": Feed("unsharded-data", "shuffle=True", "same seed"),
    "sliced_order": Feed("unsharded-data", "randperm", "same seed"),
    "twice": Feed("samples-left-out", "Subset(", "Shard once", has_a_cure=False),
    "stream": Feed("unsharded-data", "DataLoader(Stream", "get_worker_info"),
    "augmented": Feed("workers-share-generator", "DataLoader(", "dataset.noise"),
    "skipping": Feed("ranks-skip-different-batches", "DataLoader(", "all-reduce"),
    "skipping_as_often": Feed("ranks-skip-different-batches", "DataLoader(", "all-reduce", status=0),
    "untold_within": Feed("sampler-epoch-not-set", "DataLoader(", "set_epoch"),
    "evaluated_midway": Feed("trains-in-eval-mode", "model.eval()", "train()"),
    "noise": Feed("same-noise-on-all-ranks", "randn_like", "seed + rank", status=0),
    "validated": Feed("evaluation-padded", "validation = ", "padding", status=0),
}
SOUND = ("repeated", "own_cycle", "told_by_hand", "slow_to_go_on", "evaluated_without_dropout")


@pytest.mark.parametrize("name", FEEDS)
def test_a_fault_in_the_data_is_named_with_its_line_and_cure(name, check, forked, scripts):
    feed, result = FEEDS[name], check(*forked, scripts / "feeds.py", name)
    assert (result.status, result.bugs + result.warned) == (feed.status, [feed.bug]), result.text
    assert feed.line in result.line
    assert feed.advice in (result.findings + result.warnings)[0]["advice"]


@pytest.mark.parametrize("name", [name for name, feed in FEEDS.items() if feed.has_a_cure])
def test_the_cured_feed_passes_even_when_strict(name, check, forked, scripts):
    result = check(*forked, scripts / "feeds.py", name, "cured", options=["--strict"])
    assert (result.status, result.verdict) == (0, "match"), result.text
    assert "optimizer step 20 of 20" in result.progress or name == "skipping_as_often"


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_feed_that_looks_like_a_fault_passes_even_when_strict(name, check, forked, scripts):
    result = check(*forked, "--ranks", 3, scripts / "feeds.py", name, options=["--strict"])
    assert (result.status, result.verdict) == (0, "match"), result.text
    assert ("could not be followed" in " ".join(result.not_checked)) == (name == "slow_to_go_on")


def test_a_script_that_runs_on_to_its_next_epoch_never_reaches_the_network(check, forked, scripts):
    with socket.create_server(("127.0.0.1", 0)) as server:
        result = check(*forked, scripts / "feeds.py", "uploads", server.getsockname()[1])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (result.status, result.warned) == (0, []), result.text
    assert "could not be followed" in " ".join(result.not_checked)


@pytest.mark.parametrize(("used", "bugs"), [("average", []), ("teacher", ["weights-differ-at-start"])])
def test_a_copy_beside_the_wrapped_model_counts_only_if_the_loss_uses_it(used, bugs, check, forked, scripts):
    result = check(*forked, scripts / "reported" / "task_module.py", used)
    assert (result.status, result.bugs) == (len(bugs), bugs), result.text
