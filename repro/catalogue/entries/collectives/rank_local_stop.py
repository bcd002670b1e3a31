from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="rank-local-stop",
    title="one rank stops training while the others go on",
    topic=Topic.COLLECTIVES,
    symptom=Verdict.HANG,
    cause="A rank that leaves the training loop calls no more of its collectives, and the others wait in the next one.",
    trigger="A callback, a time limit or a test of the loss that ends training on some ranks only.",
    advice="Make the decision to stop on all ranks together: all-reduce the flag, or broadcast it from the rank that "
    "decides, before the break or before a callback sets should_training_stop.",
)
