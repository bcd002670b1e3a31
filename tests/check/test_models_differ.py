"""DDP's constructor refuses ranks whose models differ, and check names the bug and the line."""

SCRIPT = """
import torch
torch.distributed.init_process_group("gloo")
layers = [torch.nn.Linear(4, 4) for _ in range(1 + torch.distributed.get_rank())]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
"""


def test_ranks_that_build_different_models_are_named(check, forked, work):
    (work / "train.py").write_text(SCRIPT)
    result = check(*forked, "train.py")
    assert (result.status, result.verdict, result.bugs) == (1, "crash", ["models-differ-across-ranks"]), result.text
    assert "DistributedDataParallel" in result.line
