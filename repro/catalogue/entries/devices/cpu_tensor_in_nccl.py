from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="cpu-tensor-in-nccl",
    title="a collective gets a CPU tensor, but the group has only NCCL",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="NCCL moves GPU tensors only.",
    trigger="Reducing or gathering a count or a metric made with torch.tensor(...), or parameters that are offloaded "
    "to the CPU.",
    advice="Move the tensor to the rank's GPU first, or give the group both backends: "
    "init_process_group('cpu:gloo,cuda:nccl').",
    links=(
        "https://github.com/mistralai/mistral-inference/issues/252",
        "https://github.com/iDC-NEU/NeutronTP/issues/2",
    ),
    signatures=(
        r"No backend type associated with device type cpu",
        r"Tensors must be CUDA and dense",
    ),
)
