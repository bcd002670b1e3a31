"""On an older or a newer torch, a probe either works or leaves a gap."""

import sys

import pytest

from repro.versions.environments import stack

BACKENDS = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
STEPS = ("--steps", "3")


@pytest.fixture
def check_without(check, scripts):
    def run(name, case):
        ranks = (scripts / "fork.py", scripts / "any_torch.py", case)
        return check(sys.executable, scripts / "without_name.py", name, *ranks, options=STEPS)

    return run


def not_watched(result):
    return {gap["text"].partition(" could not be watched")[0] for gap in result.gaps if gap["id"] == "not-watched"}


def test_a_probe_that_could_not_be_installed_is_a_gap_although_the_ranks_join_later(check_without):
    result = check_without(BACKENDS, "compiles")
    assert (result.verdict, not_watched(result)) == ("inconclusive", {"a compiled graph"}), result.text
    assert "call_user_compiler" in result.reason


def test_it_is_no_gap_for_a_script_that_does_not_need_it(check_without):
    result = check_without(BACKENDS, "decorator")
    assert result.verdict == "match", result.text


def test_what_a_rank_or_its_workers_cannot_read_is_a_gap(check_without):
    result = check_without("torch:_C._current_autograd_node", "workers")
    expected = {"torch's _current_autograd_node", "the DataLoader"}
    assert (result.verdict, not_watched(result)) == ("inconclusive", expected), result.text


@pytest.mark.stacks
@pytest.mark.parametrize(
    ("case", "verdict", "bugs"),
    [
        ("sound", "match", []),
        ("reentrant", "mismatch", ["recomputation-differs"]),
        ("vector", "mismatch", ["recomputation-differs"]),
        ("gather", "mismatch", ["collective-drops-gradients"]),
    ],
)
def test_checkpoints_and_functions_are_watched_on_torch_1_11(check, scripts, port, case, verdict, bugs):
    with stack(["torch==1.11.0"], python="3.9") as python:
        torchrun = (python, "-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1")
        result = check(*torchrun, f"--master_port={port}", scripts / "any_torch.py", case, options=STEPS)
    assert (result.verdict, result.bugs) == (verdict, bugs), result.text
