"""Finding out which ranks still train under ``Join``. Ranks are counted within the joinable's process group."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Joinable


class JoinPoll:
    """Each rank answers with a number, and one that has joined with 0.

    Asking does not block. DDP goes on calling its Join methods after the block, where one rank may be evaluating alone.
    """

    def __init__(self, joinable: Joinable, answer: int) -> None:
        group = joinable.join_process_group
        self._table = torch.zeros(group.size(), dtype=torch.int32, device=joinable.join_device)
        self._table[group.rank()] = answer
        self._work = dist.all_reduce(self._table, group=group, async_op=True)

    def answers(self) -> list[int]:
        self._work.wait()
        return self._table.tolist()

    def leader(self) -> int | None:
        """A rank that still trains, if another has joined. Otherwise a fix has nothing to do."""
        answers = self.answers()
        return answers.index(max(answers)) if any(answers) and not all(answers) else None


def require_torch_for_join(major: int, minor: int) -> None:
    if tuple(map(int, torch.__version__.split(".")[:2])) < (major, minor):
        raise RuntimeError(f"torch {torch.__version__} is before {major}.{minor}. Upgrade, or give ranks equal inputs.")
