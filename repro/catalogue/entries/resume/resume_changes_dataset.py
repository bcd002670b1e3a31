from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-changes-dataset",
    title="the resumed job has another dataset",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Each launch builds the dataset differently, so the resumed run may train on what was held out, or on "
    "labels that mean something else.",
    trigger="A split or a shuffle of files without a seed, classes or a vocabulary from a set, or an unsorted listing.",
    advice="Sort whatever comes from a set or a folder, and give each split a generator with a constant seed.",
)
