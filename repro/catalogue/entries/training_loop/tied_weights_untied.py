from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="tied-weights-untied",
    title="layers that shared a weight train separate copies of it",
    topic=Topic.TRAINING_LOOP,
    symptom=Verdict.MISMATCH,
    cause="Where torch cannot change a parameter in place, it gives each layer a new one. Layers that shared a weight "
    "then each get a part of its gradient, and an optimizer state of their own.",
    trigger="Building a model with tied weights on the meta device, and then calling to_empty() or "
    "load_state_dict(assign=True). Or parallelize_module on both layers, even if it shards them alike; its "
    "documentation does not say so.",
    advice="Tie the weights again after that line, and before DDP, fully_shard and the optimizer: "
    "model.lm_head.weight = model.embed.weight, or model.tie_weights() in transformers.",
    links=("https://github.com/Modalities/modalities/issues/357",),
)
