from ..change import PIPELINE_STAGE, Change
from ..edits import After, Place
from ..regression import PIPELINE_REPLICAS_SUITE, on_gloo

_MESSAGE = """
    [pipelining] Unshard a stage before each half of a split backward

    stage_backward_input and stage_backward_weight look submod.parameters() up in
    the autograd graph. A nested FSDP module that has resharded after a forward
    gives its sharded parameters, which are not in the graph, so zero-bubble
    schedules silently dropped its gradients. Unshard first. The stage does not
    reshard after backward, so it held all of these parameters by then anyway.

    A stage whose own module is not an FSDPModule is left as it is.
"""

_EDIT = After(
    Place("_PipelineStageBase.backward_maybe_with_nosync", "self.submod.set_requires_gradient_sync(False)"),
    """
    if backward_type != "full":
        # Both halves need parameters() to be those in the autograd graph,
        # and any forward since the last backward may have resharded them.
        for module in self.submod.modules():
            if isinstance(module, FSDPModule):
                module.unshard()
    """,
)

_TEST = """
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    dp_rank, pp_rank = mesh.get_coordinate()
    torch.manual_seed(0)
    ref = torch.nn.Sequential(
        *(torch.nn.Sequential(torch.nn.Linear(4, 4)) for _ in range(4))
    )
    model, stages = deepcopy(ref), []
    for i in (pp_rank, pp_rank + 2):
        fully_shard(model[i][0], mesh=mesh["dp"])
        fully_shard(model[i], mesh=mesh["dp"])
        stages.append(
            PipelineStage(
                model[i], i, 4, torch.device("cpu"), group=mesh.get_group("pp")
            )
        )
    schedule = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=mse_loss)
    x, y = torch.randn(2, 2, 8, 4)
    if pp_rank == 0:
        schedule.step(x[dp_rank])
    else:
        schedule.step(target=y[dp_rank])
    mse_loss(ref(x), y).backward()
    for i in (pp_rank, pp_rank + 2):
        weight = model[i][0].weight
        grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        self.assertEqual(grad.full_tensor(), ref[i][0].weight.grad)
"""

CHANGE = Change(
    _MESSAGE,
    {PIPELINE_STAGE: (_EDIT,)},
    on_gloo(
        "zero_bubble_nested_fsdp",
        _TEST,
        suite=PIPELINE_REPLICAS_SUITE,
        standard=("from copy import deepcopy",),
        imports=(
            "from torch.distributed.device_mesh import init_device_mesh",
            "from torch.distributed.fsdp import fully_shard",
            "from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble",
            "from torch.nn.functional import mse_loss",
        ),
        world_size=4,
    ),
)
