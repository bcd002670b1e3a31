from ....core.outcome import Verdict
from ...entry import Affected, Bug, Topic
from ..collectives import collective_mismatch

BUG = Bug(
    id="broadcast-load-hangs",
    title="set_state_dict with broadcast_from_rank0 hangs if the other ranks pass no weights",
    topic=Topic.RESUME,
    symptom=Verdict.HANG,
    cause="set_state_dict takes an empty model_state_dict to mean that only the optimizer is loaded. So the other "
    "ranks return, and rank 0 waits in its broadcast of the weights. The option's documentation says only that rank 0 "
    "needs the full state dict.",
    trigger="set_state_dict with StateDictOptions(broadcast_from_rank0=True), and an empty model_state_dict on the "
    "other ranks.",
    advice="Call set_model_state_dict and then set_optimizer_state_dict, on every rank, with the same options.",
    links=("https://github.com/pytorch/pytorch/issues/157781",),
    affected=(Affected("torch", ">=2.4"),),
    or_else=(Verdict.CRASH,),
    signatures=collective_mismatch.BUG.signatures,
    # A timeout in set_model_state_dict has the second frame without the first.
    clues=(r"in set_state_dict\n(?:.*\n){0,8}?.* in _load_model_state_dict\n",),
)
