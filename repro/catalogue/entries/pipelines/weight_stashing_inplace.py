from ....core.outcome import Verdict
from ...entry import Affected, Bug, Fix, Onset, OriginalStack, Topic

BUG = Bug(
    id="weight-stashing-inplace",
    title="a pipeline stage overwrites weights that a backward still needs",
    topic=Topic.PIPELINES,
    symptom=Verdict.CRASH,
    cause="Autograd saves a layer's weights, not a copy, and checks their version in the backward. A pipeline stage "
    "steps its optimizer and restores stashed weights while micro-batches are in flight. From torch 1.5 both the "
    "optimizers and load_state_dict bump that version, even if the values are put back.",
    trigger="An optimizer step or load_state_dict between a micro-batch's forward and its backward, as in "
    "PipeDream's weight stashing. This is pipeline parallelism, and needs no DDP.",
    advice="Run each forward on its own copy of the weights. Do not swap them with p.data = stash, which silences "
    "the error and gives wrong gradients, and do not remove torch's version check.",
    links=("https://github.com/hku-systems/vpipe/issues/3",),
    affected=(Affected("torch", ">=1.5"),),
    signatures=(r"variables needed for gradient computation has been modified by an inplace operation",),
    clues=(r"weight_stash", r"pipelin", r"output 0 of (TBackward|AsStrided)"),
    fix=Fix(
        summary="gives a backward the weights of its forward; activations keep their version check",
        cost="A copy of a weight, input or mask each time that it is saved, kept until that backward and compared "
        "there. In a checkpoint or a custom function, each operator also passes through Python.",
    ),
    original=OriginalStack(
        "3.8",
        ("torch==1.5.0", "numpy"),
        "2020-05-01",
        note="The report has Python 3.6 and a vendor's build of torch 1.5.0a0. This is the release that followed, on "
        "the oldest Python that the ranks support.",
    ),
    onset=Onset.FIRST_BACKWARD,
    no_diff="torch documents that autograd refuses a saved tensor that was changed in place",
)
