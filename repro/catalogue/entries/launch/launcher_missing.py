from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="launcher-missing",
    title="a distributed script was started without a launcher",
    topic=Topic.LAUNCH,
    symptom=Verdict.CRASH,
    cause="init_process_group reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT from the environment, and the "
    "script reads LOCAL_RANK. A launcher sets them.",
    trigger="python train.py, a notebook or a debugger in place of torchrun, or mp.spawn without these variables.",
    advice="Start it with torchrun --nproc-per-node N train.py. With mp.spawn, set MASTER_ADDR and MASTER_PORT, and "
    "pass rank and world_size to init_process_group.",
    links=(
        "https://github.com/HRNet/HRNet-Semantic-Segmentation/issues/35",
        "https://github.com/meta-llama/llama-cookbook/issues/59",
    ),
    signatures=(
        r"environment variable (RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected, but not set",
        r"KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'",
    ),
)
