"""Why a bug has no diff."""

from __future__ import annotations

from ..catalogue import Bug

_NOT_UPSTREAM = "it comes from a script, its settings or its machine, and the catalogue blames no release for it"
_SETTING = "it comes from a setting of your own script: "
_DOCUMENTED = "torch documents that "
_CPP = "it lies in torch's C++, which a diff to the installed package cannot reach: "
_UNPROVEN = "no change to upstream's source has been proven"

REASONS = {
    "bagua-manual-optimization": "it was fixed upstream in pytorch-lightning 1.8.1",
    "buffer-broadcast-inplace": "it was fixed upstream, and torch 2.13 does not have it",
    "checkpoint-ready-twice": _DOCUMENTED + "DDP has these limits under reentrant checkpoints",
    "compile-changes-gradients": "it is a symptom of many faults, of a compiler or of a script, and not one place",
    "fsdp-unused-zero-gradient": _DOCUMENTED + "set_reduce_scatter_unused_params gives an unused parameter zeros",
    "fsdp2-rank-branch": _DOCUMENTED + "ranks which use different parameters need set_reduce_scatter_unused_params",
    "join-comm-hook": _DOCUMENTED + "a comm hook must do the dividing. Its own hooks cannot divide by the ranks that "
    "still train until the C++ reducer tells them that count",
    "join-optimizer-state": _UNPROVEN + ". Join is never told of the optimizer, the scheduler or the loss scale, so "
    "syncing them would need a new interface",
    "join-skip-unused": _CPP + "the reducer of a rank that trains decides alone which buckets it skips",
    "join-sparse-gradient": _CPP + "the reducer makes zeros like a bucket's tensor that is not there yet",
    "join-zero-accumulation": _UNPROVEN + ". Join runs all its hooks once for each forward, and a separate round for "
    "ZeRO's step breaks the joinables that come after it",
    "join-zero-stale-shard": _DOCUMENTED + "the gradients must be set before ZeRO's join hook runs. Only the script "
    "knows how it clips or unscales them",
    "multi-optimizer-unused-parameters": _SETTING + "such a model needs find_unused_parameters=True",
    "python-reducer-join": _UNPROVEN + ". A rank that has joined would have to repeat each gradient's all-reduce, "
    "in an order that only the others' backward shows",
    "python-reducer-unused": _UNPROVEN + ". That reducer has no step at the end of the backward, where the ranks "
    "could agree on what was used",
    "skip-unused-divides-gradient": _CPP + "the reducer divides a bucket before it decides to skip its sum",
    "skip-unused-no-sync": _CPP + "the reducer judges a bucket by the last forward, and not by the whole window",
    "skip-unused-rank-branch": _DOCUMENTED + "this option needs the same unused parameters on all ranks",
    "static-graph-changed": _SETTING + "static_graph=True promises that the graph does not change",
    "static-graph-manual-unsynced": "it was fixed upstream in Lightning 2.6.0",
    "trainer-loss-scale": _UNPROVEN + ". The Trainer cannot tell from a signature whether a loss uses "
    "num_items_in_batch, so each of the many heads that ignore it needs a change of its own",
    "unused-parameters": _SETTING + "such a model needs find_unused_parameters=True",
    "weight-stashing-inplace": _DOCUMENTED + "autograd refuses a saved tensor that was changed in place",
}


def why_no_diff(bug: Bug) -> str:
    return REASONS.get(bug.id, _UNPROVEN if bug.affected else _NOT_UPSTREAM)
