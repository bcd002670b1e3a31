from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="same-noise-on-all-ranks",
    title="every rank draws the same noise",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="Ranks with one seed draw the same numbers, so a step holds only one rank's worth of different noise, masks "
    "or time steps, where one process would draw them afresh for every sample.",
    trigger="One seed on all ranks, and a loss that draws noise, as in diffusion, a VAE or a GAN.",
    advice="Once the model is built and the data is split, add the rank to the seed: torch.manual_seed(seed + rank), "
    "or set_seed(seed, device_specific=True) in accelerate.",
    links=("https://github.com/Robbyant/lingbot-vla-v2/issues/41",),
)
