from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="loss-without-graph",
    title="the loss is not connected to any trainable parameter",
    topic=Topic.CHECKPOINTING,
    symptom=Verdict.CRASH,
    cause="backward needs a graph, and nothing that led to this tensor recorded one.",
    trigger="A reentrant checkpoint whose inputs are frozen, as in adapter fine-tuning; every parameter frozen; "
    "no_grad; or a loss rebuilt from .item() or .detach().",
    advice="With activation checkpointing, pass use_reentrant=False or call model.enable_input_require_grads(). "
    "Otherwise follow the loss back to the first tensor whose requires_grad is False.",
    links=(
        "https://github.com/huggingface/transformers/issues/26377",
        "https://github.com/pytorch/pytorch/issues/7617",
    ),
    signatures=(r"element \d+ of tensors does not require grad and does not have a grad_fn",),
)
