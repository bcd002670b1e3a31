from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Fix, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.framework is Framework.HF_TRAINER and traits.takes_loss_kwargs


BUG = Bug(
    id="trainer-loss-scale",
    title="the HF Trainer multiplies a stock model's gradients by the processes and the accumulation steps",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="The Trainer takes **kwargs in a model's forward to mean that its loss is divided by num_items_in_batch. It "
    "then does not divide by the accumulation steps, and multiplies by the processes. Gradients, their clipping and "
    "the logged loss are all off by that factor.",
    trigger="A model whose loss is a plain mean, as most classification, masked-LM and encoder-decoder heads' are, on "
    "several processes or with accumulation. The causal LMs use the count, so only a term that is added to their "
    "loss is affected, such as a router's.",
    advice="Set model.accepts_loss_kwargs = False before you build the Trainer.",
    links=("https://github.com/huggingface/transformers/pull/34191",),
    affected=(Affected("transformers", ">=5"),),
    fix=Fix(
        summary="averages the terms of the loss that ignore num_items_in_batch, and leaves the others as they are",
        cost="Two divisions of a scalar for each micro-batch.",
    ),
    strikes=_strikes,
    no_diff="no change to upstream's source has been proven. The Trainer cannot tell from a signature whether a loss "
    "uses num_items_in_batch, so each of the many heads that ignore it needs a change of its own",
)
