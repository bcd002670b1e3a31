from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-skips-checkpoint",
    title="the job resumes from an older checkpoint than its latest",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="The steps since the older one are trained again.",
    trigger="Checkpoints are sorted as text, so that step 5 comes after step 10; or the job resumes from its best "
    "checkpoint, or from a fixed path.",
    advice="Choose the checkpoint by its step as a number, or write the latest one's name to a file once it is whole.",
)
