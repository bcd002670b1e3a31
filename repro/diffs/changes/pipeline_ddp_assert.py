from ..change import PIPELINE_STAGE, Change
from ..edits import Before, Place
from ..regression import IMPORT_DDP, PIPELINE_REPLICAS_SUITE, on_gloo

_MESSAGE = """
    [pipelining] Infer the metadata of a DDP stage under no_sync

    Metadata inference called the DDP wrapper outside no_sync, which prepared the
    reducer for a backward. The first microbatch then reduced as well as the last.
    With no forward between them, as in GPipe, each parameter was recorded twice for
    the bucket rebuild, and the next step failed an internal assert. Use no_sync, as
    every other forward of a stage does. The first microbatch therefore no longer
    broadcasts the buffers that inference has just broadcast.

    static_graph=True stays unsupported. It gave wrong gradients, and now fails as
    it does in any first backward under no_sync.
"""

_EDIT = Before(
    Place("PipelineStage._compute_outputs", "return module("),
    """
    if isinstance(module, DistributedDataParallel):
        # Otherwise DDP would reduce in the first microbatch's backward.
        with module.no_sync():
            return module(*args, **kwargs)
    """,
)

_TEST = """
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    dp_rank, pp_rank = mesh.get_coordinate()
    torch.manual_seed(0)
    ref = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))
    module = DDP(deepcopy(ref[pp_rank]), process_group=mesh.get_group("dp"))
    stage = PipelineStage(
        module, pp_rank, 2, torch.device("cpu"), group=mesh.get_group("pp")
    )
    schedule = ScheduleGPipe(stage, 4, loss_fn=mse_loss)
    for _ in range(3):
        x, y = torch.randn(2, 2, 8, 4)
        if stage.is_first:
            schedule.step(x[dp_rank])
        else:
            schedule.step(target=y[dp_rank])
        mse_loss(ref(x), y).backward()
        self.assertEqual(module.module.weight.grad, ref[pp_rank].weight.grad)
        module.zero_grad()
        ref.zero_grad()
"""

CHANGE = Change(
    _MESSAGE,
    {PIPELINE_STAGE: (_EDIT,)},
    on_gloo(
        "pipeline_ddp_metadata_inference",
        _TEST,
        suite=PIPELINE_REPLICAS_SUITE,
        standard=("from copy import deepcopy",),
        imports=(
            IMPORT_DDP,
            "from torch.distributed.device_mesh import init_device_mesh",
            "from torch.distributed.pipelining import PipelineStage, ScheduleGPipe",
            "from torch.nn.functional import mse_loss",
        ),
        world_size=4,
    ),
)
