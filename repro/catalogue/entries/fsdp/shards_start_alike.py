from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="shards-start-alike",
    title="every rank fills its shard with the same random numbers",
    topic=Topic.FSDP,
    symptom=Verdict.MISMATCH,
    cause="Ranks with one seed draw the same numbers for their own rows, so each neuron exists once for every rank.",
    trigger="Initialising to_local() after fully_shard, or a DTensor that is on the CPU, with one seed on all ranks.",
    advice="Initialise the whole tensor and pass it to distribute_tensor, or initialise before fully_shard. A seed for "
    "each shard will do too, if HSDP's copies of a shard share theirs.",
    links=("https://github.com/allenai/OLMo-core/pull/307", "https://github.com/pytorch/torchtitan/issues/3106"),
)
