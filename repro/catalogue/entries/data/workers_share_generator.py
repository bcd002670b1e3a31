from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="workers-share-generator",
    title="a DataLoader's workers draw the same random numbers",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="Each worker gets a copy of the dataset, with any generator in it. torch seeds only the global ones anew, so "
    "the workers repeat each other's augmentations or samples.",
    trigger="A numpy, random or torch generator that the dataset keeps, or a worker_init_fn that sets one seed.",
    advice="Seed the generator in each worker from torch.utils.data.get_worker_info().seed.",
)
