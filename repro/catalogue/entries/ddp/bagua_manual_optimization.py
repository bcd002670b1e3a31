from ....core.outcome import Verdict
from ...entry import Affected, Bug, Fix, Onset, OriginalStack, Topic

BUG = Bug(
    id="bagua-manual-optimization",
    title="Lightning's Bagua strategy crashes under manual optimization",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="Around a manual training step, Lightning sets require_backward_grad_sync on the wrapper, as it would on "
    "torch's DDP. On Bagua's wrapper that is a read-only property, and the flag itself belongs to wrapper.inner.",
    trigger="strategy='bagua' with automatic_optimization=False.",
    advice="Upgrade to pytorch-lightning 1.8.1.",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/12534",),
    affected=(Affected("pytorch-lightning", ">=1.6,<1.8.1"),),
    # Python names the attribute from 3.10, and rewords the error from 3.11.
    signatures=(
        r"AttributeError: can't set attribute(?! ')",
        r"can't set attribute 'require_backward_grad_sync'",
        r"property 'require_backward_grad_sync' of .* has no setter",
    ),
    clues=(r"bagua", r"require_backward_grad_sync"),
    fix=Fix(
        summary="overrides the strategy, so that the flag reaches Bagua's inner wrapper",
        cost="None. It changes nothing from pytorch-lightning 1.8.1.",
    ),
    original=OriginalStack("3.9", ("torch==1.11.0", "pytorch-lightning==1.6.0", "bagua-cuda113==0.9.0"), "2022-04-01"),
    onset=Onset.FIRST_BACKWARD,
    no_diff="it was fixed upstream in pytorch-lightning 1.8.1",
)
