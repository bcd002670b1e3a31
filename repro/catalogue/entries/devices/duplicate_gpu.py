from ....core.outcome import Verdict
from ...entry import Bug, Detail, Topic

BUG = Bug(
    id="duplicate-gpu",
    title="two ranks use one GPU",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="NCCL needs a GPU of its own for each rank of a group.",
    trigger="No rank chooses its device, so all use cuda:0; a device fixed in the code; or more ranks on a node than "
    "it has visible GPUs.",
    advice="Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before building the model and before any "
    "collective, and keep --nproc-per-node at most the number of GPUs.",
    links=("https://github.com/Peterande/D-FINE/issues/289", "https://github.com/NVlabs/Sana/issues/204"),
    signatures=(
        r"Duplicate GPU detected",
        r"Multiple Ranks are using the same GPU",
    ),
    detail=Detail(
        r"rank (\d+) and rank (\d+) both on CUDA device (\w+)", r"ranks \1 and \2 are both on the GPU with bus id \3"
    ),
)
