from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-loses-random-state",
    title="the random state does not come back after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Dropout, noise and augmentation draw other numbers, or the same as at the start. That seldom harms "
    "training, but the run cannot be repeated.",
    trigger="A generator is not saved, or the script draws from it between the load and the first step, as a new "
    "pass over a DataLoader does.",
    advice="Save each rank's own state of every generator, as from torch.get_rng_state(), and restore it where it "
    "was saved: within an epoch, that is after you have begun the pass over the loader. Or seed each step from "
    "the step and the rank. In a loader's workers, seed each sample from the epoch and its index.",
    cures=(
        (
            "lightning",
            "Lightning saves no random state. Seed each step from global_step and the rank, or keep every "
            "rank's state in on_save_checkpoint and on_load_checkpoint.",
        ),
        (
            "accelerate",
            "load_state restores the global generators, so draw nothing between it and the first step, and "
            "give the DataLoader a generator of its own. Or seed each step from the step and the rank.",
        ),
    ),
)
