from ..change import PIPELINE_STAGE, Change
from ..edits import Place, Reword
from ..regression import IMPORT_DDP, PIPELINE_REPLICAS_SUITE, on_gloo

_MESSAGE = """
    [pipelining] Reduce a DDP stage's gradients after its last weight backward

    stage_backward_weight sets .grad from autograd.grad, so the AccumulateGrad hooks
    of DDP never ran, and replicas drifted apart under zero-bubble schedules. After
    the last weight backward, accumulate zeros into each gradient, which runs those
    hooks. The reduction does not overlap with the backward, and a tensor hook on a
    parameter sees the zeros. Stages with a dw_builder are left as they are.

    Fixes #144530
"""

_EDIT = Reword(
    Place("_PipelineStageBase.backward_maybe_with_nosync", "if last_backward:"),
    """\
if last_backward and backward_type == "weight":
    result = perform_backward(backward_type)()
    # autograd.grad does not run DDP's hooks. Accumulating zeros does.
    params = [
        p
        for p in self.submod.parameters()
        if p.requires_grad and p.grad is not None
    ]
    self.submod.reducer.prepare_for_backward(  # type: ignore[union-attr, operator]
        [p.view_as(p) for p in params]
    )
    torch.autograd.backward(
        params, [torch.zeros_like(p.grad) for p in params]
    )
elif last_backward:""",
    old="if last_backward:",
)

_TEST = """
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    dp_rank, pp_rank = mesh.get_coordinate()
    torch.manual_seed(0)
    ref = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    model = deepcopy(ref)
    stages = [
        PipelineStage(
            DDP(model[i], process_group=mesh.get_group("dp")),
            i,
            4,
            torch.device("cpu"),
            group=mesh.get_group("pp"),
        )
        for i in (pp_rank, pp_rank + 2)
    ]
    schedule = ScheduleInterleavedZeroBubble(stages, 4, loss_fn=mse_loss)
    x, y = torch.randn(2, 2, 8, 4)
    if pp_rank == 0:
        schedule.step(x[dp_rank])
    else:
        schedule.step(target=y[dp_rank])
    mse_loss(ref(x), y).backward()
    for i in (pp_rank, pp_rank + 2):
        self.assertEqual(model[i].weight.grad, ref[i].weight.grad)
"""

CHANGE = Change(
    _MESSAGE,
    {PIPELINE_STAGE: (_EDIT,)},
    on_gloo(
        "zero_bubble_ddp",
        _TEST,
        suite=PIPELINE_REPLICAS_SUITE,
        standard=("from copy import deepcopy",),
        imports=(
            IMPORT_DDP,
            "from torch.distributed.device_mesh import init_device_mesh",
            "from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble",
            "from torch.nn.functional import mse_loss",
        ),
        world_size=4,
    ),
)
