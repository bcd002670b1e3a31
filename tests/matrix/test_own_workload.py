import pytest

from repro.core.cell import Cell
from repro.core.errors import BadInput
from repro.core.outcome import Comparison, Verdict

OF_A_RESUME = {Comparison.UNBROKEN, Comparison.SAMPLES}


def own(name, **settings):
    return Cell(workload=f"own_models:{name}", **{"accumulate_grad_batches": 2, **settings})


@pytest.mark.parametrize("name", ["with_dropout", "with_a_frozen_layer"])
@pytest.mark.parametrize("framework", ["lightning", "hf_trainer"])
def test_a_users_model_gets_the_crash_the_fix_and_the_whole_proof(prover, name, framework):
    outcome = prover.prove(own(name, static_graph=True, framework=framework))
    assert (outcome.bug, outcome.final.verdict, outcome.as_expected) == ("static-graph-accumulation", "match", True)
    assert {measure.comparison for measure in outcome.final.measures} == set(Comparison) - OF_A_RESUME


@pytest.mark.parametrize("settings", [{}, {"optimizer": "zero"}, {"framework": "hf_trainer"}], ids=str)
def test_the_factorys_own_optimizer_takes_the_steps(prover, settings):
    attempt = prover.attempt(own("with_its_own_optimizer", **settings))
    assert attempt.verdict is Verdict.MATCH, attempt.reason
    assert attempt.evidence["optimizers"] == ["ZeroRedundancyOptimizer" if "optimizer" in settings else "Adagrad"]


@pytest.mark.parametrize("name", ["with_sparse_adam", "with_a_scheduler"])
def test_an_optimizer_is_proved_through_a_resume(prover, name):
    attempt = prover.attempt(own(name, framework="torch", resume="mid_epoch"))
    assert attempt.verdict is Verdict.MATCH, attempt.reason


def test_ddp_sees_an_output_that_the_loss_does_not_use(prover):
    outcome = prover.prove(
        own("with_an_unused_output", framework="torch", static_graph=True, accumulate_grad_batches=1)
    )
    assert (outcome.attempt.verdict, outcome.bug, outcome.surprise) == ("crash", "static-graph-unused-output", "")


def test_its_unused_layer_is_predicted_and_cured(prover):
    outcome = prover.prove(own("with_a_spare_head"))
    assert (outcome.prediction.bug, outcome.final.verdict, outcome.as_expected) == ("unused-parameters", "match", True)


@pytest.mark.parametrize("name", ["with_batch_norm", "with_a_summed_loss", "with_ragged_batches"])
def test_a_loss_that_no_large_batch_equals_is_no_mismatch(prover, name):
    attempt = prover.attempt(own(name))
    assert attempt.verdict is Verdict.MATCH, attempt.reason
    assert "not compared with one large batch" in attempt.notes[0]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("noisy", "draws random numbers other than through dropout"),
        ("counting", "keeps state between batches"),
        ("spectral", "its forward changes buffers (model.1.weight_u"),
        ("unseeded", "different batches in different processes"),
        ("exploding", "not finite on one device either"),
    ],
)
def test_a_model_that_is_not_repeatable_is_inconclusive_and_the_cause_is_named(prover, name, cause):
    attempt = prover.attempt(own(name))
    assert attempt.verdict is Verdict.INCONCLUSIVE
    assert cause in attempt.reason


@pytest.mark.parametrize(
    ("workload", "cause"),
    [
        ("own_models:raising", "FileNotFoundError: weights.pt"),
        ("own_models:model_alone", "must return (model, batches, loss)"),
        ("own_models:one_batch", "all batches are equal"),
        ("own_models:unreduced", "returned shape (4, 2), not a scalar"),
        ("own_models:with_dropuot", "Did you mean 'with_dropout'"),
        ("own_models:with_an_optimizer_of_another_model", "no parameter of the model"),
        ("no_such_module:factory", "no module 'no_such_module'"),
    ],
)
def test_a_factory_that_fails_is_bad_input_that_names_the_cause(prover, workload, cause):
    with pytest.raises(BadInput) as caught:
        prover.prove(Cell(workload=workload))
    assert cause in str(caught.value)


def test_a_model_that_cannot_checkpoint_is_unsupported_before_the_run(prover):
    outcome = prover.prove(own("with_dropout", checkpointing="reentrant"))
    assert (outcome.attempt.verdict, outcome.as_expected) == (Verdict.UNSUPPORTED, True)


@pytest.mark.pretrained
def test_real_bert_goes_through_the_static_graph_crash_the_fix_and_a_match(prover):
    outcome = prover.prove(Cell(True, 2, "reentrant", workload="my_bert:factory"))
    print(f"worst error {outcome.final.max_error}, notes {outcome.final.notes}, {outcome.final.seconds:.0f} s")
    assert (outcome.attempt.verdict, outcome.bug) == (Verdict.CRASH, "static-graph-accumulation")
    assert outcome.final.verdict is Verdict.MATCH, outcome.final.reason
    assert outcome.final.evidence["static_graph"]
