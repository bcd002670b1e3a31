from ....core.outcome import Verdict
from ...entry import Affected, Bug, Fix, Onset, OriginalStack, Topic

BUG = Bug(
    id="static-graph-accumulation",
    title="static_graph crashes when gradients accumulate under no_sync",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="With static_graph, DDP learns the graph in its first iteration and all-reduces when that backward ends, "
    "even under no_sync, which has left the reducer unprepared. Up to torch 2.0.1 an unsynced pass does not count as "
    "an iteration, so it repeats the first. Before 2.2, an autograd worker thread (any CUDA run) turns the assert "
    "into a SystemError.",
    trigger="static_graph=True, and a backward under no_sync before the graph is learnt. Lightning, accelerate and "
    "the HF Trainer use no_sync whenever they accumulate.",
    advice="Sync the first micro-batch of the run (the first two up to torch 2.0.1), or turn static_graph off.",
    links=(
        "https://github.com/Lightning-AI/pytorch-lightning/issues/19354",
        "https://github.com/pytorch/pytorch/issues/143580",
    ),
    affected=(Affected("torch", ">=1.11"),),
    signatures=(
        r"expect_autograd_hooks_\s*INTERNAL ASSERT FAILED",
        r"run_backward.*returned NULL without setting an (error|exception)",
        # Up to torch 2.0.1, a first manual_backward under no_sync teaches DDP an empty graph.
        r"training graph has changed in this iteration, e.g., one parameter is unused in first iteration",
    ),
    fix=Fix(
        summary="learns the graph in the first synced backward; static_graph stays on",
        cost="A Python hook for each parameter in each backward. No gradient is reduced under no_sync.",
    ),
    original=OriginalStack("3.9", ("torch==2.0.1", "lightning==2.0.2", "transformers==4.30.2"), "2023-07-14"),
    onset=Onset.END_OF_FIRST_BACKWARD,
    strikes=lambda cell, traits, stack: cell.uses_reducer and cell.static_graph and cell.skips_sync,
)
