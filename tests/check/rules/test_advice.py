"""Where two causes look alike, the one that is named fits what was measured."""

import dataclasses

import pytest
from staging import backward, raised, run, step, waiting_in

from repro.check.judge import judge
from repro.core.events.data import BatchDrawn, PassBegan
from repro.core.events.process import Place, Status
from repro.core.events.reference import Compared, Recomputed
from repro.launch.supervisor import Stop

MIXED = "aten.add.Tensor: got mixed torch.Tensor and DTensor, need to convert all torch.Tensor to DTensor"
TIMED_OUT = "Timed out waiting 20000ms for recv operation to complete"


def bugs(evidence):
    return [finding.id for finding in judge(evidence.job).findings]


@pytest.mark.parametrize("end", [waiting_in("barrier", backwards=1), {"finished": True, "status": Status(backwards=1)}])
@pytest.mark.parametrize(("batches", "bug"), [(5, "rank-local-stop"), (1, "uneven-inputs")])
def test_a_rank_that_stops_with_batches_left_is_not_short_of_data(end, batches, bug):
    def script(rank):
        return [PassBegan(1, None, (batches, 5)[rank]), BatchDrawn(1, 1, ("ab"[rank],)), backward(rank), step()]

    assert bugs(run(script, ends=(end, waiting_in("backward", backwards=2)), stop=Stop.STALLED)) == [bug]


def test_a_slow_rank_is_named_when_torchs_timeout_fires():
    waited = {**raised(TIMED_OUT), **waiting_in("backward", backwards=2)}
    [finding] = judge(run(ends=({"place": Place(location="train.py:upload")}, waited)).job).findings
    assert (finding.verdict, finding.location) == ("hang", "train.py:upload")
    assert "raise the timeout" in finding.advice


@pytest.mark.parametrize(("fsdp2", "bug"), [(False, "plain-tensor-meets-dtensor"), (True, "sharded-weight-used")])
def test_a_weight_is_called_sharded_only_under_fsdp(fsdp2, bug):
    end = raised(MIXED)
    end["error"] = dataclasses.replace(end["error"], under_fsdp2=fsdp2)
    assert bugs(run(ends=(end, end))) == [bug]


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ({Compared.OTHER: 1.0, Compared.LAYER: 1.0, Compared.RESULT: 0.0}, "match"),
        ({Compared.OTHER: 1.0, Compared.RESULT: 0.1}, "mismatch"),
        ({Compared.LAYER: 1.0}, "mismatch"),
        ({Compared.OTHER: 1.0, Compared.RESULT: 1e-4}, "inconclusive"),
        ({Compared.OTHER: 1.0}, "inconclusive"),
        ({Compared.NOTHING: 0.0}, "inconclusive"),
    ],
)
def test_a_recomputed_block_is_judged_by_its_result(errors, verdict):
    runs = [Recomputed("train.py:checkpoint", error, 1e-3, compared=compared) for compared, error in errors.items()]
    assert judge(run(lambda rank: [runs, backward(rank), step()]).job).verdict == verdict
