"""Fixes as users apply them. Everything that touches torch runs in a rank."""

import json
import subprocess
import sys
import textwrap

import pytest

from repro import catalogue, fixes
from repro.core.cell import Cell
from repro.core.errors import BadInput
from repro.core.outcome import Verdict

# Bagua's strategy is not on this stack, so its fix refuses.
HERE = tuple(bug for bug in fixes.available() if bug != "bagua-manual-optimization")
PATCHED_ON_DEMAND = (
    "torch.distributed.optim",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch._dynamo.backends.distributed",
    "torch._inductor.output_code",
    "transformers.trainer",
)


def test_an_unknown_fix_names_the_nearest():
    with pytest.raises(BadInput, match="Did you mean 'unused-parameters'"):
        fixes.apply("unused-parameter")


@pytest.mark.parametrize("optimization", ["automatic", "manual_no_sync"])
def test_the_static_graph_fix_keeps_the_flag_and_the_saving_of_no_sync(prover, optimization):
    cell = Cell(static_graph=True, accumulate_grad_batches=3, optimization=optimization)
    fixed = prover.attempt(cell, ["static-graph-accumulation"])
    always_synced = prover.attempt(cell.changed({"optimization": "manual"}))
    assert (fixed.verdict, fixed.evidence["static_graph"]) == (Verdict.MATCH, True)
    assert fixed.evidence["collectives"][0] == [0, 0, 2]  # the first sync also agrees on the unused parameters
    assert fixed.evidence["collectives"][1:] == [[0, 0, 1]] * 3
    assert always_synced.evidence["collectives"][1:] == [[1, 1, 1]] * 3


@pytest.mark.parametrize("framework", ["lightning", "torch"])
@pytest.mark.parametrize("workload", ["mlp", "shared_block", "unused_branch", "gan_toggle", "two_losses"])
@pytest.mark.parametrize("order", [1, -1], ids=["in_order", "reversed"])
def test_all_fixes_can_be_active_together(prover, framework, workload, order):
    cell = Cell(True, 2, "reentrant", "manual_no_sync", workload=workload, framework=framework)
    attempt = prover.attempt(cell, HERE[::order])
    assert attempt.verdict is Verdict.MATCH, attempt.reason


def everything():
    """Each attribute of each module of torch, Lightning and the HF Trainer, and of each class in them."""
    owners, found = {}, {}
    for name, module in list(sys.modules.items()):
        watched = name.split(".")[0] in ("torch", "lightning", "pytorch_lightning") or name == "transformers.trainer"
        if watched and type(module) is type(sys):
            owners[id(module)] = module
            owners.update((id(value), value) for value in vars(module).values() if issubclass(type(value), type))
    for number, owner in owners.items():  # each once, although many modules import it
        for key, value in vars(owner).items():
            found[number, key] = value, len(value) if key.endswith("_hooks") and isinstance(value, dict) else 0
    return found


def changed(before):
    after = everything()
    keys = {key for key in before.keys() | after.keys() if key[1] not in ("__warningregistry__", "__annotations__")}
    absent = (None, None)
    pairs = ((key, before.get(key, absent), after.get(key, absent)) for key in keys)
    return sorted(key[1] for key, old, new in pairs if old[0] is not new[0] or old[1] != new[1])


def apply_and_undo():
    import gc
    import importlib

    gc.disable()  # it would walk through each snapshot again and again
    for package in ("lightning.pytorch", "pytorch_lightning", *PATCHED_ON_DEMAND):
        importlib.import_module(package)
    before = everything()
    for bug in HERE:
        importlib.import_module(f"repro.fixes.{fixes.source(bug).stem}")
    seen = {"import": changed(before)}
    for bug in HERE:
        with fixes.applied(bug), fixes.applied(bug):
            seen[f"with {bug}"] = changed(before)
        seen[f"after {bug}"] = changed(before)
    with fixes.applied(*HERE):
        pass
    return {**seen, "after all": changed(before)}


def test_importing_changes_nothing_and_undoing_restores_everything(spawn):
    (seen,) = spawn(apply_and_undo, world_size=1)
    assert {moment for moment, names in seen.items() if names} == {f"with {bug}" for bug in HERE}, seen


def out_of_order():
    import torch
    from torch.nn.parallel import DistributedDataParallel

    with fixes.applied("static-graph-changed"):
        fixes.apply("unused-parameters")
    plain, static = (DistributedDataParallel(torch.nn.Linear(2, 2), static_graph=on) for on in (False, True))
    return fixes.active(), plain.find_unused_parameters, static.static_graph


def test_leaving_a_block_keeps_a_fix_that_was_applied_for_good_inside_it(spawn):
    assert spawn(out_of_order, backend="gloo") == [(("unused-parameters",), True, True)] * 2


def train_after_wrapping(bug, static_graph=False, shared=False, spare=False, accumulate=1, by_hand=False):
    """Imports, model and wrapper come first, and the fix last. Returns the worst error against one device."""
    import contextlib
    import copy

    import torch
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.checkpoint import checkpoint

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block, self.spare = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4) if spare else None

        def forward(self, x, step):
            x = self.first(x)
            for _ in range(2):
                x = checkpoint(self.block, x, use_reentrant=True) if shared else self.block(x)
            return (self.spare(x) if spare == "at first" and not step else x).square().mean()

    torch.manual_seed(0)
    model, rank, worst = Model(), torch.distributed.get_rank(), 0.0
    alone, ddp = copy.deepcopy(model), DistributedDataParallel(model, static_graph=static_graph)
    fixes.apply(*filter(None, [bug]))
    for step in range(3):
        data = torch.randn(accumulate, 2, 5, 4)
        for micro in range(accumulate):
            sync = micro == accumulate - 1
            if by_hand:
                ddp.require_backward_grad_sync = sync
            with contextlib.nullcontext() if sync or by_hand else ddp.no_sync():
                (ddp(data[micro, rank], step) / accumulate).backward()
        alone(data, step).backward()
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            worst = max(worst, 0.0 if ours.grad is None else float((ours.grad - theirs.grad).abs().max()))
            ours.grad = theirs.grad = None
    return worst


@pytest.mark.parametrize(
    ("bug", "options"),
    [
        ("static-graph-accumulation", {"static_graph": True, "accumulate": 3}),
        ("static-graph-accumulation", {"static_graph": True, "accumulate": 3, "by_hand": True}),
        ("checkpoint-ready-twice", {"shared": True}),
        ("unused-parameters", {"spare": True}),
        ("multi-optimizer-unused-parameters", {"spare": "at first"}),
        ("static-graph-changed", {"static_graph": True, "spare": "at first"}),
    ],
)
def test_a_fix_works_after_the_model_is_wrapped(launcher, bug, options):
    broken = launcher.run(lambda: train_after_wrapping(None, **options), backend="gloo")
    cured = launcher.run(lambda: train_after_wrapping(bug, **options), backend="gloo")
    assert catalogue.find(bug).signed(broken.failures[0].text)
    assert max(cured.values()) < 1e-6


def apply_after_freezing():
    import torch

    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    ddp.module.bias.requires_grad_(False)
    with pytest.raises(fixes.FixRefused, match=r"unused-parameters cannot take effect.*frozen"):
        fixes.apply("checkpoint-ready-twice", "unused-parameters")
    return fixes.active()


def test_a_fix_that_cannot_take_effect_refuses_and_applies_nothing(spawn):
    assert spawn(apply_after_freezing, backend="gloo") == [(), ()]


UNDER_DDP_SPAWN = """
    import json
    import lightning as L, torch
    from lightning.pytorch.strategies import DDPStrategy
    from repro import fixes

    ROWS = torch.arange(48.0).reshape(12, 4).sin()

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(ROWS[self.global_rank :: 2])

    if __name__ == "__main__":
        model, alone = Model(), Model()
        trainer = L.Trainer(
            accelerator="cpu", devices=2, strategy=DDPStrategy(static_graph=True, start_method="spawn"),
            accumulate_grad_batches=2, max_epochs=1, use_distributed_sampler=False, barebones=True,
        )
        with fixes.applied("static-graph-accumulation"):
            trainer.fit(model)
        optimizer = alone.configure_optimizers()
        for rows in ROWS.split(4):
            optimizer.zero_grad()
            alone.training_step(rows, 0).backward()
            optimizer.step()
        json.dump([m.layer.weight.tolist()[0] for m in (model, alone, Model())], open("weights.json", "w"))
"""


@pytest.mark.suites
def test_a_fix_reaches_the_ranks_of_ddp_spawn(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    (tmp_path / "train.py").write_text(textwrap.dedent(UNDER_DDP_SPAWN))
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    trained, alone, untrained = json.loads((tmp_path / "weights.json").read_text())
    assert trained == pytest.approx(alone, abs=1e-6)
    assert trained != pytest.approx(untrained, abs=1e-3)
