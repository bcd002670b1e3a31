from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="local-rank-argument",
    title="the script rejects the launcher's --local-rank",
    topic=Topic.LAUNCH,
    symptom=Verdict.CRASH,
    cause="torch.distributed.launch adds an argument to the script's own: --local_rank before torch 2.0, and "
    "--local-rank since.",
    trigger="A script whose parser knows only the other spelling, or neither.",
    advice="Launch with torchrun and read os.environ['LOCAL_RANK'], or accept both: "
    "parser.add_argument('--local-rank', '--local_rank', type=int).",
    links=("https://github.com/LiheYoung/UniMatch-V2/issues/2", "https://github.com/sail-sg/metaformer/issues/12"),
    signatures=(r"(unrecognized arguments|not used by the HfArgumentParser):.{0,200}--local[-_]rank",),
)
