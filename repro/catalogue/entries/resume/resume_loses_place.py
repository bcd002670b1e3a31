from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-loses-place",
    title="samples repeat or are skipped after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="The resumed run is at another place in the data, or has another order for its epoch, so some samples "
    "count twice and others not at all.",
    trigger="The epoch or the batch within it is not restored, or the order comes from a generator that starts again.",
    advice="Save the epoch and the number of batches that are done. To resume, call sampler.set_epoch(epoch) and "
    "skip those batches, or use torchdata's StatefulDataLoader. Seed any shuffle by the epoch. If you draw "
    "batches at random, save the generator's state on every rank.",
    cures=(
        (
            "lightning",
            "Save at the end of an epoch: within one, Lightning starts a plain DataLoader again. With "
            "workers, it draws the first order before it calls set_epoch, so set the sampler's epoch yourself "
            "in train_dataloader. With a StatefulDataLoader, drop its state from a checkpoint of the last "
            "batch, or an epoch is skipped.",
        ),
        (
            "transformers",
            "Leave ignore_data_skip off, and keep the batch size. After the first epoch, the Trainer loses "
            "its place under group_by_length and in a finite IterableDataset: give it a sampler that is "
            "seeded by the epoch, or a dataset with a length.",
        ),
        (
            "accelerate",
            "Use DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0), and call loader.set_epoch(epoch) "
            "before each epoch. Within an epoch, go on with accelerator.skip_first_batches.",
        ),
        (
            "deepspeed",
            "DeepSpeed does not save its loader. Put the epoch and the batch into client_state, call "
            "sampler.set_epoch(epoch), and skip the batches that are done.",
        ),
    ),
    links=(
        "https://github.com/Lightning-AI/pytorch-lightning/issues/21938",
        "https://github.com/huggingface/accelerate/issues/2016",
        "https://github.com/huggingface/transformers/issues/33544",
    ),
)
