"""Fix for join-optimizer-state.

When Join ends, it copies the weights from a rank that trained to the end, and nothing else. A rank that joined early
has also missed the steps of its optimizer, its learning rate scheduler and its GradScaler, so the next epoch updates
each rank differently. Here their state is copied too. Join is told of none of them, so they are searched for.

Upstream: https://github.com/pytorch/pytorch/issues/90057
Versions: torch 2.0 and later.
"""

from __future__ import annotations

from typing import Any, Callable

from torch.distributed.algorithms.join import Joinable
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer, lr_scheduler

from .shared.join_broadcast import broadcast_from, data_only, overwritten, settings_of
from .shared.join_pairing import find_updaters, pair_updaters, watch_updaters
from .shared.join_ranks import JoinPoll, require_torch_for_join
from .shared.patching import Cure, Patches, apply_and_undo


def _synced_groups(optimizer: Any, names: dict[Any, str]) -> list[Any]:
    return [group for group in optimizer.param_groups if any(parameter in names for parameter in group["params"])]


def _state_of(updater: Any, names: dict[Any, str]) -> Any:
    """Of an optimizer, only what concerns the parameters that DDP syncs, which ``names`` holds."""
    if not isinstance(updater, Optimizer):
        return data_only(updater.state_dict())
    settings = list(map(settings_of, _synced_groups(updater, names)))
    if isinstance(updater, Joinable) or not hasattr(updater, "state"):  # ZeRO has kept stepping its shard
        return settings, {}, {}, {}
    counters = {name: value for name, value in vars(updater).items() if isinstance(value, (int, float))}
    common = {key: value for key, value in updater.state.items() if isinstance(key, str)}
    return settings, counters, common, {name: updater.state.get(parameter) for parameter, name in names.items()}


def _load_state(updater: Any, state: Any, names: dict[Any, str]) -> None:
    if isinstance(updater, lr_scheduler.ReduceLROnPlateau) and updater.last_epoch == state["last_epoch"]:
        return  # it has missed no step, and may be watching this rank's own loss
    if not isinstance(updater, Optimizer):
        return updater.load_state_dict(overwritten(updater.state_dict(), state))
    # Not load_state_dict(), which replaces the groups that a script may hold, and rounds to each parameter's dtype.
    settings, counters, common, by_name = state
    for group, values in zip(_synced_groups(updater, names), settings):
        group.update(overwritten(group, values))
    vars(updater).update(counters)
    for key, value in [*common.items(), *((p, by_name[name]) for p, name in names.items() if name in by_name)]:
        if value is None:
            updater.state.pop(key, None)
        else:
            updater.state[key] = value


def _copy_state_at_the_end(original: Callable[..., None], ddp: Any, is_last_joiner: bool) -> None:
    original(ddp, is_last_joiner)
    leader = JoinPoll(ddp, is_last_joiner).leader()
    if leader is None:
        return
    names = {p: name for name, p in ddp.module.named_parameters() if name not in ddp.parameters_to_ignore}
    found = find_updaters(names)
    own = [(type(updater).__name__, updated, _state_of(updater, names)) for updater, updated in found]
    theirs = broadcast_from(leader, ddp, own)
    if not is_last_joiner:
        updaters = [updater for updater, _ in found]
        for here, there in pair_updaters(updaters, own, theirs, copy_the_missed_state).items():
            _load_state(updaters[here], theirs[there][2], names)


@Cure
def copy_the_missed_state(patches: Patches) -> None:
    require_torch_for_join(2, 0)
    watch_updaters(patches)
    patches.around(DistributedDataParallel, "_sync_final_model", _copy_state_at_the_end)


apply, undo = apply_and_undo("join-optimizer-state", copy_the_missed_state)
