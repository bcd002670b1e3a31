from ....core.outcome import Verdict
from ...entry import Affected, Bug, Topic

BUG = Bug(
    id="deepspeed-rank-branch",
    title="DeepSpeed's ZeRO mixes up layers that only some ranks use",
    topic=Topic.OTHER_STRATEGIES,
    symptom=Verdict.MISMATCH,
    cause="In stages 1 and 2, each rank fills a bucket with the gradients that it has, in the order that they come, "
    "and the buckets are added up as they lie. So layers of one shape are averaged together in silence. Stage 3 "
    "raises. DeepSpeed's maintainers say in its issues that all ranks must run the same layers in the same order.",
    trigger="ZeRO, and ranks that use different layers, such as experts or the encoder of one modality.",
    advice="Run every layer on every rank, in the same order, and multiply the unwanted outputs by zero. Or use ZeRO "
    "stage 0.",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/2343",
        "https://github.com/deepspeedai/DeepSpeed/issues/1186",
    ),
    affected=(Affected("deepspeed"),),
    or_else=(Verdict.CRASH,),
    signatures=(r"Detected a disagreement on list contents between rank",),
    no_diff="DeepSpeed's maintainers hold that every rank must run the same layers",
)
