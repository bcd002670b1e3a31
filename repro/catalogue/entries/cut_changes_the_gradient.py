from ...core.outcome import Verdict
from ..entry import Bug

BUG = Bug(
    id="cut-changes-the-gradient",
    title="layers or sequences that are cut between ranks give another gradient than the whole",
    symptom=Verdict.MISMATCH,
    cause="The ranks' parts do not make up what one process computes from the same weights and samples. This is what "
    "was measured; which part is wrong is not known.",
    trigger="Under tensor parallelism, a bias that every rank adds, or a softmax or norm over a rank's own features. "
    "Under context parallelism, labels, positions or a causal mask that are made after the sequence is cut.",
    advice="Compare each layer's output with that of one process, from the first layer on. Shift labels and number "
    "positions before you cut a sequence.",
)
