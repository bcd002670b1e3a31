from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="trains-in-eval-mode",
    title="training goes on in eval mode after an evaluation",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="In eval mode dropout is off and BatchNorm uses its stored statistics. Gradients are still computed and "
    "synced, so nothing fails.",
    trigger="An evaluation or a preview within the epoch, often on rank 0 alone, that calls eval() and not train().",
    advice="Call train() on the model after the evaluation, on every rank that ran it.",
    links=("https://github.com/fartashf/vsepp/issues/4", "https://github.com/unslothai/unsloth/pull/11238"),
)
