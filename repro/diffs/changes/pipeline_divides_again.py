from ..change import PIPELINE_STAGE, Change
from ..edits import After, Before, Place, Reword
from ..regression import PIPELINE_SUITE, on_gloo

_MESSAGE = """
    [pipelining] Scale each gradient once

    With scale_grads=True, each stage divided all of .grad by n_microbatches at the
    end of each step. Gradients of an earlier step() were divided again, also by
    eval(), and so was a parameter that two stages of one rank share. Now a step
    undoes the last scaling before it adds to the gradients, the last stage to
    finish scales a shared parameter, and eval() scales nothing. One step() from
    cleared gradients gives the same bits as before.

    A gradient that comes from a backward outside the schedule, before its first
    step, is still scaled.
"""

_SCALE = "_PipelineStageBase.scale_grads"
_STAGE_EDITS = (
    After(
        Place("_PipelineStageBase.__init__", "self.submod = submodule"),
        """
        # The parameters whose gradients the last step has scaled
        self._scaled_params: list[nn.Parameter] = []
        # How many local stages have yet to finish with each parameter
        self._unfinished_stages: dict[nn.Parameter, int] = {}
        """,
    ),
    Reword(
        Place(_SCALE, "if grad_scale_factor != 1:"),
        "if grad_scale_factor != 1 and self.has_backward:",
        old="if grad_scale_factor != 1:",
    ),
    Before(
        Place(_SCALE, "if p.grad is not None:"),
        """
        if self._unfinished_stages.get(p, 1) > 1:
            self._unfinished_stages[p] -= 1
            continue
        self._scaled_params.append(p)
        """,
    ),
)

_SCHEDULE_EDITS = (
    Before(
        Place("_PipelineSchedule", "def eval("),
        '''
        def _prepare_grad_scaling(self, stages: list[_PipelineStageBase]) -> None:
            """
            Turn the gradients of earlier steps back into sums over microbatches, as
            this step will scale them with its own, and count the stages that share
            each parameter.
            """
            if not (self.scale_grads and self._has_backward):
                return
            for p in {p for stage in stages for p in stage._scaled_params}:
                if p.grad is not None:
                    p.grad.mul_(self._n_microbatches)
            unfinished = Counter(p for stage in stages for p in stage.submod.parameters())
            for stage in stages:
                stage._scaled_params.clear()
                stage._unfinished_stages = unfinished

        ''',
    ),
    Before(
        Place("PipelineScheduleSingle.step", "args_split, kwargs_split"),
        "self._prepare_grad_scaling([self._stage])\n\n",
    ),
    Before(
        Place("PipelineScheduleMulti.step", "args_split, kwargs_split"),
        "self._prepare_grad_scaling(self._stages)\n\n",
    ),
)

_TEST = """
    torch.manual_seed(0)
    ref = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(4)))
    ref[3].weight = ref[1].weight  # both are on rank 1
    model, indices = deepcopy(ref), (self.rank, self.rank + 2)
    stages = [PipelineStage(model[i], i, 4, torch.device("cpu")) for i in indices]
    schedule = ScheduleInterleaved1F1B(stages, 4, loss_fn=mse_loss)
    for _ in range(3):
        x, y = torch.randn(2, 8, 4)
        args, target = ((x,), None) if self.rank == 0 else ((), y)
        schedule.step(*args, target=target)
        mse_loss(ref(x), y).backward()
    with torch.no_grad():
        schedule.eval(*args, target=target)
    for i in indices:
        self.assertEqual(model[i].weight.grad, ref[i].weight.grad)
"""

CHANGE = Change(
    _MESSAGE,
    {PIPELINE_STAGE: _STAGE_EDITS, "torch/distributed/pipelining/schedules.py": _SCHEDULE_EDITS},
    on_gloo(
        "pipeline_scale_grads_once",
        _TEST,
        suite=PIPELINE_SUITE,
        standard=("from copy import deepcopy",),
        imports=(
            "from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B",
            "from torch.nn.functional import mse_loss",
        ),
    ),
)
