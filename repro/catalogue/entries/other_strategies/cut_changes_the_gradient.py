from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="cut-changes-the-gradient",
    title="layers or sequences that are cut between ranks give another gradient than the whole",
    topic=Topic.OTHER_STRATEGIES,
    symptom=Verdict.MISMATCH,
    cause="The ranks' parts do not make up what one process computes from the same weights and samples. This is what "
    "was measured; which part is wrong is not known.",
    trigger="Under tensor parallelism, a bias that every rank adds, or a backward that all-reduces once too often. "
    "Under context parallelism, labels, positions or a causal mask that are made after the sequence is cut. In a "
    "pipeline, a gradient that goes to another micro-batch's backward.",
    advice="Run one batch on the ranks and in one process. Compare the layers' outputs from the first on, and if they "
    "agree, their gradients from the last back. The first that differs has the fault.",
)
