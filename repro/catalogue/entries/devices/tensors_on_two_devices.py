from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="tensors-on-two-devices",
    title="one operation gets tensors on different devices",
    topic=Topic.DEVICES,
    symptom=Verdict.CRASH,
    cause="A rank's model, its inputs and every tensor made on the way must be on that rank's device.",
    trigger="cuda:0 fixed in the code, a tensor made without a device or kept as a plain attribute, or "
    "device_map='auto', which spreads one model over all GPUs.",
    advice="Move the model and each batch to the device of LOCAL_RANK, make tensors with device=x.device, and "
    "register constants as buffers. Under DDP, leave out device_map='auto'.",
    links=(
        "https://github.com/RupertLuo/Valley/issues/18",
        "https://github.com/visual-openllm/visual-openllm/issues/20",
    ),
    signatures=(
        r"Expected all tensors to be on the same device",
        r"module must have its parameters and buffers on device",
    ),
)
