from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="cuda-after-fork",
    title="a forked process uses CUDA",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="CUDA's state does not survive a fork, and the parent had already started it.",
    trigger="A data set that uses the GPU in DataLoader workers, or ranks forked from a script or notebook that has "
    "touched CUDA.",
    advice="Keep data sets on the CPU and move each batch in the loop. Start other processes with the spawn method, "
    "set under `if __name__ == '__main__'`; in a notebook, do not touch CUDA before the launch.",
    links=("https://github.com/pytorch/pytorch/issues/40403", "https://github.com/traveller59/spconv/issues/408"),
    signatures=(r"Cannot re-initialize CUDA in forked subprocess",),
)
