from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="optimizer-holds-stale-parameters",
    title="the optimizer holds other tensors than the model trains",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="An optimizer keeps the tensors that it was given. Those that the model has in their place get the gradients "
    "and never move, while the other layers still lower the loss.",
    trigger="Replacing a layer or calling fully_shard after the optimizer is built; or building it after a forward "
    "under FSDP2, which leaves the root's parameters gathered. Or tensor parallelism under "
    "torch.distributed._composable.replicate, whose first forward replaces each DTensor parameter; its documentation "
    "does not say so.",
    advice="Build the optimizer once the model has its final layers and is sharded. Under FSDP2, do so before the "
    "first forward, or call model.reshard() first. Over tensor parallelism, take replicate from "
    "torch.distributed._composable.replicate_with_fsdp.",
    links=(
        "https://github.com/pytorch/pytorch/issues/149205",
        "https://github.com/huggingface/transformers/pull/3519",
        "https://github.com/pytorch/pytorch/issues/152712",
    ),
)
