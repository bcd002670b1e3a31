"""Each rule speaks on evidence of its fault, and stays silent on the nearest evidence without it."""

import dataclasses
import errno
import math
from typing import NamedTuple

import pytest
import test_data_rules
import test_experiments
import test_resume_rules
import test_state_rules
import test_strategies
from staging import (
    MEAN,
    ONES,
    OWN,
    WRAP,
    accumulated,
    backward,
    epoch,
    mean_over,
    raised,
    run,
    sound,
    step,
    w,
    waiting_in,
)

from repro.check import rulebook
from repro.check.evidence import Evidence
from repro.check.finding import Check
from repro.check.judge import judge
from repro.core.events.backward import Caller, CutOff, Expecting, GradientDropped, LossReading
from repro.core.events.decisions import FrameworkWarned, MetricRead
from repro.core.events.model import BufferInLoss, BuffersChanged, CommHookRegistered, WeightsLoaded
from repro.core.events.process import ProbeError
from repro.core.events.reference import (
    CompileUsed,
    GraphChecked,
    LeftCheckpoint,
    Proof,
    Recomputed,
)
from repro.core.events.sandbox import Refusals, RefusedConnection
from repro.core.events.updates import Clipped, SchedulerStepped
from repro.launch.supervisor import Stop
from repro.report import check_text

RULES = {rule.examine.__name__: rule for rule in rulebook.all_rules()}
SOUND = run()
FINISHED = {"finished": True}
LOST = raised("Connection closed by peer", time=0.5)
INPLACE = "modified by an inplace operation: [torch.FloatTensor [8]] is at version 3; expected version 2 instead"
HALF = mean_over(times=0.5, factors=(0.5,), divisors=(2.0,))
QUARTER = mean_over(times=0.25, factors=(0.5, 0.5), divisors=(2.0, 2.0))
ACCELERATE = (Caller.OTHER_FRAMEWORK,)


class Case(NamedTuple):
    """``says`` is a bug's id, or a part of a gap or limit."""

    rule: str
    says: str
    fires: Evidence
    silent: Evidence = SOUND


def with_events(*events, **began):
    return run(lambda rank: [backward(rank), *events, step(**began)])


def compiled(proof, error=0.0, uncompiled_factor=None):
    """A run without the compiler follows if its gradients' factor is given."""

    def plain(rank):
        return [backward(rank, own=[uncompiled_factor * value for value in OWN[rank]]), step()]

    events = [CompileUsed("train.py:compile"), GraphChecked("train.py:compile", proof, error, 0.01)]
    return run(lambda rank: [events, sound(rank)], uncompiled=run(plain).job if uncompiled_factor else None)


def hooked(*synced):
    """A backward for each synced gradient."""

    def script(rank):
        later = [backward(rank, after=after, carried=w(synced[0])) for after in synced[1:]]
        return [CommHookRegistered("train.py:hook"), backward(rank, after=synced[0]), later, step(synced[-1])]

    return run(script)


def with_loss(loss_of_rank):
    return run(lambda rank: [backward(rank, loss=loss_of_rank(rank)), step()])


def with_buffer(values):
    return run(lambda rank: [sound(rank), BufferInLoss("w"), BuffersChanged(w(values[rank]))])


def with_schedule(end):
    def script(rank):
        for done in range(6):
            yield [sound(rank), *(SchedulerStepped(1, "train.py:schedule", 2 * done + n, end) for n in (1, 2))]

    return run(lambda rank: list(script(rank)))


def with_counts(*steps):
    return run(lambda rank: [accumulated(rank, *map(mean_over, counts)) for counts in steps])


def clipping(gradients):
    def script(rank):
        clip = Clipped(1, "train.py:clip", 1.0, gradients=w(gradients[rank]))
        return [backward(rank, after=gradients[rank]), clip, step((0.5, 0.5, 0.0))]

    return run(script)


def synced_by_hand(gradient):
    return run(lambda rank: [backward(rank, after=OWN[rank]), step(gradient)], wrap=None)


def never_zeroed(rank):
    return [
        backward(rank, loss=HALF),
        step(),
        backward(rank, after=(2, 4, 0), loss=HALF, carried=w(MEAN)),
        step((2, 4, 0)),
    ]


def zeroed_early(rank):
    return [[backward(rank, batch=0, loss=HALF), backward(rank, batch=1, loss=HALF), step()]] * 2


def cut(parameter, checkpoint=False):
    return with_events(CutOff((parameter,), "train.py:layer", checkpoint), trainable=("w", "stem"))


ACCUMULATING = run(lambda rank: [accumulated(rank, HALF, HALF, callers=ACCELERATE)] * 2)
LOCAL_SGD = run(
    lambda rank: [[backward(rank, after=OWN[rank]), step(OWN[rank], after=after)] for after in (OWN[rank], MEAN)]
)
HOOKED = run(lambda rank: [CommHookRegistered(None), backward(rank, after=OWN[rank]), step(OWN[rank], after=OWN[rank])])
SHARDED = run(epoch)
BARRIER = waiting_in("barrier", backwards=1)
BUCKET = Refusals(connections=(RefusedConnection("curl", "bucket.example", 1.0),))
READ_ONLY = (raised("Read-only file system", errno=errno.EROFS), LOST)


def monitored(*values):
    return run(lambda rank: [sound(rank), MetricRead("Lightning", "EarlyStopping", "val_loss", values[rank], None)])


def stalled(first):
    return run(ends=(first, BARRIER), stop=Stop.STALLED)


def apart(expecting=Expecting.SYNC, **job):
    return run(
        lambda rank: [backward(rank, after=OWN[rank], expecting=expecting), step(OWN[rank], after=OWN[rank])], **job
    )


CASES = [
    Case(
        "rank_raised",
        "buffer-broadcast-inplace",
        run(ends=(LOST, raised(INPLACE, rebroadcast=True))),
        run(ends=(LOST, LOST)),
    ),
    Case(
        "rank_raised", "models-differ-across-ranks", run(ends=(LOST, raised("DDP expects same model across all ranks")))
    ),
    Case(
        "rank_died",
        "rank 1 died first",
        run(ends=(LOST, {"died": 1.0}), status=1),
        run(ends=(FINISHED, {"died": 1.0}), status=0),
    ),
    Case("ranks_out_of_step", "uneven-inputs", stalled(waiting_in("backward", backwards=2))),
    Case("ranks_out_of_step", "forward-on-one-rank", stalled(waiting_in("_sync_buffers", training=False))),
    Case(
        "ranks_out_of_step",
        "collective-mismatch",
        stalled(waiting_in("broadcast", backwards=1)),
        stalled(waiting_in("broadcast", parked=True)),
    ),
    Case("decided_by_a_local_metric", "rank-local-metric", monitored(0.9, 1.4), monitored(0.9, 0.9)),
    Case("frameworks_warned", "Lightning warned: rank 0", run(lambda r: [FrameworkWarned("Lightning", f"rank {r}")])),
    Case("watching_failed", "the loss could not be watched", with_events(ProbeError("the loss", "TypeError"))),
    Case("steps_prove_nothing", "never stepped", run(lambda rank: [backward(rank)])),
    Case("ranks_elsewhere", "only 1 of the 2 ranks", run(ends=(FINISHED,))),
    Case(
        "ended_without_a_cause",
        "status 1",
        run(status=1),
        run(status=1, output="terminate called without an active exception"),
    ),
    Case("steps_not_comparable", "within the backward", with_events(in_backward=True)),
    Case("later_steps", "after optimizer step 1", run(ends=({}, {}), stop=Stop.ENOUGH)),
    Case(
        "sandbox_refused",
        "refused a write",
        run(ends=READ_ONLY, overlay=True),
        run(ends=READ_ONLY),
    ),
    Case("went_on_without_a_server", "reaches bucket.example, which takes --network", run(refusals=BUCKET)),
    Case("left_out_of_comparisons", "told to ignore", run(wrap=dataclasses.replace(WRAP, ignored=("b",)))),
    Case("copies_agree", "not-finite", run(lambda rank: [backward(rank), step((math.nan, 0, 0))])),
    Case("copies_agree", "local SGD", LOCAL_SGD),
    Case("copies_agree", "forward-bypasses-ddp", apart(Expecting.NOTHING)),
    Case("copies_agree", "last-backward-unsynced", apart(Expecting.NO_SYNC)),
    Case("copies_agree", "second-backward-unsynced", apart(Expecting.SPENT)),
    Case("copies_agree", "parameters-outside-ddp", apart(wrap=None)),
    Case("copies_agree", "unfrozen-after-wrap", apart(wrap=dataclasses.replace(WRAP, trainable=()))),
    Case("copies_agree", "rank-local-update", apart()),
    Case("copies_agree", "communication hook may intend", HOOKED),
    Case(
        "copies_agree",
        "rank-local-learning-rate",
        run(lambda rank: [backward(rank), step(after=OWN[rank], rate=rank)]),
    ),
    Case(
        "copies_agree",
        "loads weights after",
        run(lambda rank: [WeightsLoaded("train.py:load"), backward(rank), step(before=OWN[rank], after=OWN[rank])]),
        with_events(WeightsLoaded("train.py:load")),
    ),
    Case("buffers_agree", "depends on buffers", with_buffer(OWN), with_buffer([ONES, ONES])),
    Case(
        "optimizers_get_the_mean",
        "collective-drops-gradients",
        with_events(GradientDropped("all_gather", "train.py:gather")),
        with_events(GradientDropped("all_gather", "train.py:gather", scaled=True)),
    ),
    Case(
        "optimizers_get_the_mean",
        "gradient-is-not-the-mean",
        run(lambda rank: [backward(rank, after=ONES), step(ONES)]),
    ),
    Case("optimizers_get_the_mean", "clip-before-sync", clipping(OWN), clipping([MEAN, MEAN])),
    Case("optimizers_get_the_mean", "gradients-not-averaged", synced_by_hand((2, 4, 0)), synced_by_hand(MEAN)),
    Case(
        "only_the_global_batch_counts",
        "2 times as much on rank 0 as on rank 1",
        with_loss(lambda rank: mean_over(4 + 4 * rank)),
        with_loss(lambda rank: mean_over(4 + 4 * rank, times=1 + rank)),
    ),
    Case(
        "only_the_global_batch_counts",
        "unequal-sample-weights",
        with_counts((4, 8), (6, 3)),
        with_counts((4, 8), (4, 8)),
    ),
    Case("only_the_global_batch_counts", "no sum or mean", with_loss(lambda rank: LossReading(coupled=True))),
    Case("only_the_global_batch_counts", "adaptive or random", with_loss(lambda rank: mean_over(times=1 + rank))),
    Case("schedule_per_process", "scheduler-steps-per-process", with_schedule(end=6), with_schedule(end=12)),
    Case("same_batches", "unsharded-data", run(lambda rank: [backward(rank, own=MEAN), step()])),
    Case("shares_overlap", "unsharded-data", run(lambda rank: epoch(rank, ["ab", "cd"])), SHARDED),
    Case("shares_overlap", "seed differs", run(lambda rank: epoch(rank, seed=str(rank))), SHARDED),
    Case("sharded_too_often", "samples-left-out", run(lambda rank: epoch(rank, replicas=4)), SHARDED),
    Case(
        "workers_overlap",
        "unsharded-data",
        run(lambda rank: epoch(rank, ["ab", "ab", "cd"], workers=2)),
        run(lambda rank: epoch(rank, ["ab", "cd", "ef"], workers=2)),
    ),
    Case("checkpoint_without_gradient", "checkpoint-drops-gradients", cut("stem", True), cut("w", True)),
    Case("cut_from_the_graph", "parameter-cut-off", cut("stem"), cut("w")),
    Case("idle_parameters", "stem: trainable", with_events(trainable=("w", "stem")), cut("stem")),
    Case(
        "clipped_while_scaled",
        "clip-before-unscale",
        with_events(Clipped(1, "train.py:clip", limit=1.0, scale=1024.0)),
        with_events(Clipped(1, "train.py:clip", limit=1024.0, scale=1024.0, scale_read=True)),
    ),
    Case("stale_gradients", "gradients-not-zeroed", run(never_zeroed), ACCUMULATING),
    Case(
        "wrong_scale",
        "accumulation-scale",
        run(lambda rank: accumulated(rank, QUARTER, QUARTER, callers=ACCELERATE)),
        ACCUMULATING,
    ),
    Case(
        "wrong_scale",
        "accumulation-scale",
        run(lambda rank: accumulated(rank, mean_over(), mean_over(), promised_divisor=2)),
        run(lambda rank: accumulated(rank, mean_over(), mean_over())),
    ),
    Case(
        "short_step",
        "short-accumulation-window",
        run(lambda rank: [accumulated(rank, HALF, HALF), accumulated(rank, HALF)]),
        ACCUMULATING,
    ),
    Case(
        "recomputed_otherwise",
        "preserve_rng_state=False",
        with_events(Recomputed("train.py:checkpoint", 0.5, 1e-3, forgets_random_state=True)),
        with_events(Recomputed("train.py:checkpoint", 1e-6, 1e-3, forgets_random_state=True)),
    ),
    Case("optimizers_get_the_mean", "communication hook", hooked((2.0, 4.0, 0.0)), hooked(MEAN)),
    Case("optimizers_get_the_mean", "communication hook", hooked((2.0, 4.0, 0.0), ONES), hooked(MEAN, ONES)),
    Case("left_a_checkpoint", "stored instead of returning", with_events(LeftCheckpoint("train.py:checkpoint"))),
    Case("compiled_otherwise", "in eager mode", compiled(Proof.EAGER, 0.5), compiled(Proof.EAGER, 1e-6)),
    Case("compiled_otherwise", "gradient of a compiled graph", compiled(Proof.NOTHING), compiled(Proof.NOTHING, 0, 1)),
    Case("compiled_otherwise", "run without torch.compile", compiled(Proof.EAGER, 0, 2), compiled(Proof.EAGER, 0, 1)),
    Case("compiler_was_off", "Unset it", with_events(CompileUsed(None, "TORCHDYNAMO_DISABLE")), compiled(Proof.EAGER)),
    Case("discarded_micro_batches", "micro-batches-discarded", run(zeroed_early), ACCUMULATING),
]
ALWAYS_SPEAK = {"never_checked"}


def said(evidence, *rules):
    ruling = rulebook.apply(evidence, [RULES[name] for name in rules])
    findings = [
        f"{found.bug and found.bug.id}: {found.summary}: {found.detail}" for found in ruling.findings + ruling.warnings
    ]
    return [*findings, *(gap.text for gap in ruling.gaps), *ruling.limits]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}-{case.says}")
def test_a_rule_speaks_only_on_its_fault(case):
    [sentence] = said(case.fires, case.rule)
    assert case.says in sentence
    assert said(case.silent, case.rule) == []


def test_every_rule_has_a_case():
    cases = [*CASES, *test_data_rules.CASES, *test_experiments.CASES, *test_state_rules.CASES, *test_strategies.CASES]
    cases += test_resume_rules.CASES
    assert {case.rule for case in cases} | ALWAYS_SPEAK == set(RULES)


def test_a_sound_run_matches_with_its_measures_and_limits():
    judged = judge(SOUND.job)
    assert judged.verdict == "match"
    assert [measure.comparison for measure in judged.measures] == ["rank_gradients", "rank_weights", "replay"]
    assert judged.not_checked[0].endswith("run ddp-repro check-resume")
    assert judged.not_checked[1].startswith("evaluation")


def test_a_match_says_what_was_verified_before_what_was_not():
    text = " ".join(check_text.render(Check(("train",), judge(SOUND.job))).split())
    assert text.index("verified:") < text.index("(worst error 0, bound 0.0001)") < text.index("not checked:")


def test_the_order_in_which_rules_are_asked_changes_nothing():
    for case in CASES:
        assert rulebook.apply(case.fires, reversed(rulebook.all_rules())) == rulebook.apply(case.fires)


def test_gradients_that_are_never_reset_supersede_a_short_step():
    evidence = run(never_zeroed)
    assert said(evidence, "short_step")[0].startswith("short-accumulation-window")
    assert [text.partition(":")[0] for text in said(evidence, "short_step", "stale_gradients")] == [
        "gradients-not-zeroed"
    ]


def test_an_inplace_error_is_not_put_down_to_buffers_that_were_never_broadcast_again():
    assert "buffer-broadcast-inplace" not in said(run(ends=(LOST, raised(INPLACE))), "rank_raised")[0]


def test_a_rank_that_raised_is_blamed_before_a_peer_that_lost_it_earlier():
    assert [failure.rank for failure in judge(run(ends=(LOST, raised("bad sample"))).job).failures] == [1, 0]
