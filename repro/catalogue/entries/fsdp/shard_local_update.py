from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="shard-local-update",
    title="the optimizer treats each shard as a whole tensor",
    topic=Topic.FSDP,
    symptom=Verdict.MISMATCH,
    cause="Under FSDP a rank holds some rows of each weight. An update that takes a norm or a product over the matrix "
    "comes out differently from those rows alone, and changes with the number of ranks.",
    trigger="Muon, LAMB, LARS or Shampoo written for whole tensors, and run on to_local().",
    advice="Compute the update on the DTensors, or gather with full_tensor() and take the rank's rows of the result.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/8437",),
)
