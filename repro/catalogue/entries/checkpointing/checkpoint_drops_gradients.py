from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="checkpoint-drops-gradients",
    title="a reentrant checkpoint with frozen inputs trains nothing inside it",
    topic=Topic.CHECKPOINTING,
    symptom=Verdict.MISMATCH,
    cause="A reentrant checkpoint joins the autograd graph only through its inputs and outputs. If no input requires "
    "a gradient, its backward never runs, and a value that it does not return has no gradient.",
    trigger="Reentrant checkpointing behind frozen layers, as in adapter fine-tuning. find_unused_parameters=True "
    "hides the crash that would show it.",
    advice="Pass use_reentrant=False to checkpoint(). With transformers, model.enable_input_require_grads() also "
    "works.",
    links=("https://github.com/huggingface/transformers/issues/21381",),
)
