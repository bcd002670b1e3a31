from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-draws-alike",
    title="all ranks draw the same random numbers after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Each rank had a stream of its own, and now they share dropout masks and noise, which makes the batch "
    "less diverse.",
    trigger="Every rank loads the random state that rank 0 saved, or the resume leaves out the seeding by rank.",
    advice="Gather and save the state of every rank, and let each load its own. In a distributed checkpoint, put "
    "the rank into the key. Or seed by the rank and the step after the load.",
)
