from ....core.cell import Cell, Framework
from ....core.outcome import Environment, Verdict
from ....core.traits import Traits
from ...entry import Affected, Bug, Onset, Topic


def _strikes(cell: Cell, traits: Traits, stack: Environment) -> bool:
    return cell.framework is Framework.HF_TRAINER and cell.resumes and traits.ties_weights


BUG = Bug(
    id="trainer-saves-no-tied-weights",
    title="the HF Trainer crashes as it saves a plain module with tied weights",
    topic=Topic.RESUME,
    symptom=Verdict.CRASH,
    cause="The Trainer hands the state_dict of any model that is not a PreTrainedModel to safetensors, which refuses "
    "tensors that share memory. The Trainer's docs allow a plain nn.Module, and do not name this limit.",
    trigger="A Trainer whose model is a plain nn.Module with a weight that two layers share, at its first save.",
    advice="Keep the weight in one layer, and let the other use it in the forward, as in F.linear(x, "
    "self.embedding.weight).",
    affected=(Affected("transformers", ">=4.35"),),
    onset=Onset.HALF_WAY,
    signatures=(r"Some tensors share memory, this will lead to duplicate memory on disk",),
    clues=(r"transformers/trainer",),
    example="framework=hf_trainer resume=epoch_end workload=tied",
    strikes=_strikes,
)
