from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="resume-loses-optimizer",
    title="the optimizer's state does not come back after a resume",
    topic=Topic.RESUME,
    symptom=Verdict.MISMATCH,
    cause="Adam's moments and its count of steps, or SGD's momentum, are not those of the weights, so the next "
    "updates have the wrong size.",
    trigger="The state is not saved or not loaded, the optimizer is built again after the load, or a sharded state "
    "comes from one rank only.",
    advice="Save optimizer.state_dict(), and call load_state_dict on every rank, on the optimizer that trains. "
    "Gather a sharded state first: with consolidate_state_dict for ZeroRedundancyOptimizer, or with "
    "FSDP.optim_state_dict and optim_state_dict_to_load.",
    cures=(
        ("lightning", "Save with save_weights_only=False, and resume with trainer.fit(model, ckpt_path=PATH)."),
        (
            "transformers",
            "Leave save_only_model off, and resume with trainer.train(resume_from_checkpoint=...), not with "
            "from_pretrained alone.",
        ),
        (
            "accelerate",
            "Pass the optimizer through accelerator.prepare, and use save_state and load_state, not save_model.",
        ),
        ("deepspeed", "Call engine.load_checkpoint with load_optimizer_states=True and load_module_only=False."),
        (
            "torch.distributed.checkpoint",
            "Load into the dict of get_optimizer_state_dict, and pass it to set_optimizer_state_dict: "
            "dcp.load fills only the keys that it is given, and a new optimizer's own state_dict has none. "
            "With allow_partial_load, a layer that had no gradient yet resumes one step too far; delete its "
            "state after the load.",
        ),
    ),
    links=("https://github.com/EvolvingLMMs-Lab/OneVision-Encoder/pull/65",),
)
