"""A change to torch's source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from .edits import Edit
from .regression import Regression

DDP = "torch/nn/parallel/distributed.py"
FSDP_GROUP = "torch/distributed/fsdp/_fully_shard/_fsdp_param_group.py"
PIPELINE_STAGE = "torch/distributed/pipelining/stage.py"

# The release of torch on which tests/diffs/test_proof.py has passed.
PROVEN_ON = "2.13.0"


@dataclass(frozen=True)
class Change:
    """``message`` is a commit's: a subject, then why, and what the change leaves as it was. ``edits`` are by file."""

    message: str
    edits: Mapping[str, tuple[Edit, ...]]
    regression: Regression
