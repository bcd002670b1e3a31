from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="attribute-behind-wrapper",
    title="the model's attribute is looked up on its DDP wrapper",
    topic=Topic.DDP,
    symptom=Verdict.CRASH,
    cause="DDP passes on the forward call, but not the model's other methods and attributes.",
    trigger="model.generate, model.config or model.save_pretrained after wrapping.",
    advice="Reach it through model.module, or accelerator.unwrap_model(model). Keep calling the wrapper itself for "
    "the training forward, or nothing is synced.",
    links=(
        "https://github.com/Project-MONAI/GenerativeModels/issues/354",
        "https://github.com/VinAIResearch/XPhoneBERT/issues/7",
    ),
    signatures=(r"'(Distributed)?DataParallel' object has no attribute '(?!_|module')",),
)
