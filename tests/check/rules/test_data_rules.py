"""The rules for data beyond the watched batches: each speaks on its fault, and not on the nearest evidence."""

import dataclasses
import random
from typing import NamedTuple

import pytest
from staging import accumulated, backward, epoch, mean_over, run, sound, step

from repro.check import rulebook
from repro.check.evidence import Evidence
from repro.core.events.backward import Feed, LossReading, ModuleInput, Term, TrainerSeen
from repro.core.events.data import BatchDrawn, LoaderBuilt, PassBegan, Sharding
from repro.core.events.samples import (
    EpochCompared,
    Evaluated,
    NextEpoch,
    NoiseDrawn,
    Part,
    Sample,
    ShareRead,
    Shuffled,
    WorkersInStep,
)
from repro.launch.supervisor import Stop

SKIPS = "ranks-skip-different-batches"
CUT_SHORT = {"ends": ({}, {}), "stop": Stop.ENOUGH}


class Case(NamedTuple):
    rule: str
    says: str
    fires: Evidence
    silent: Evidence


def sharing(contents, indices=None, members=None, **sharding):
    """``contents``, ``indices`` and ``members`` are by rank."""

    def script(rank):
        samples = tuple(map(Sample, map(str, (indices or contents)[rank]), map(str, contents[rank])))
        part = members and Part("train.py:split", 0.5, tuple(members[rank]))
        began, *rest = epoch(rank, **sharding)
        return [
            dataclasses.replace(began, length=2500),
            rest,
            ShareRead(1, 0, 10_000, 10_000, (rank,), samples, part),
        ]

    return run(script)


def fed(batches, evaluated=((), ())):
    def script(rank):
        steps = [[backward(rank, feed=Feed((ModuleInput(batch, 4),))), step()] for batch in batches[rank]]
        return [list(map(Evaluated, evaluated[rank])), steps]

    return run(script)


def after_an_epoch(*events):
    return run(lambda rank: [epoch(rank), *events])


def before_steps(events_of_rank):
    return run(lambda rank: [[event, backward(rank, feed=FOUR_ROWS), step()] for event in events_of_rank(rank)])


def shuffling(pools):
    return before_steps(lambda rank: [Shuffled("train.py:shuffle", 1000, str(rank), (pools[rank],))])


def skipping(skipped, lengths=(100, 100), ending=CUT_SHORT, then=(), **began):
    def script(rank):
        draws = [BatchDrawn(1, 1, tuple(f"{rank} {batch} {row}" for row in "abcd")) for batch in range(9)]
        steps = [[drawn] if batch == skipped[rank] else [drawn, sound(rank)] for batch, drawn in enumerate(draws)]
        return [PassBegan(1, "train.py:loader", lengths[rank], **began), steps, *then]

    return run(script, **ending)


def compared(*outcomes):
    return after_an_epoch(*(EpochCompared(BEGAN, outcome) for outcome in (NextEpoch.UNKNOWN, *outcomes)))


def loading(batches, **began):
    """``batches`` has, by rank, the rows and the indices of each batch. The model is fed the same on both ranks."""

    def script(rank):
        steps = []
        for number, (rows, indices) in enumerate(batches[rank]):
            feed = Feed((ModuleInput(f"input {number}", 2),), loader=1)
            steps.append([BatchDrawn(1, 1, tuple(rows), tuple(indices)), backward(rank, feed=feed), step()])
        return [dataclasses.replace(BEGAN, **began), steps]

    return run(script)


def in_the_trainer(*multipliers):
    losses = [mean_over(times=times) for times in multipliers]
    return run(lambda rank: [TrainerSeen(False, counts=True, averages_tokens=True), accumulated(rank, *losses)])


BEGAN = PassBegan(1, "train.py:loader", 50, samples=100)
ALIKE = [[("ab", "01"), ("cd", "23")]] * 2
FOUR_ROWS = Feed((ModuleInput("", 4),))
HALVES, OVERLAPPING = (range(100), range(100, 200)), (range(100), range(50, 150))
APART = sharing(HALVES)
CASES = [
    Case("trainer_takes_a_mean_for_a_share", "4 times", in_the_trainer(2, 2), in_the_trainer(0.4, 0.6)),
    Case("trainer_takes_a_mean_for_a_share", "2 times", in_the_trainer(2), in_the_trainer(1)),
    Case("shares_overlap", "unsharded-data", sharing(OVERLAPPING), APART),
    Case("shares_overlap", "train.py:split", sharing(OVERLAPPING, members=HALVES), sharing(HALVES, members=HALVES)),
    # Each rank reads a file of its own, or the data is full of duplicates.
    Case("shares_overlap", "split-differs", sharing(OVERLAPPING, HALVES), sharing(HALVES, (range(100),) * 2)),
    Case("shares_overlap", "repeats", sharing(OVERLAPPING), sharing(([*range(50)] * 2,) * 2, HALVES)),
    Case("shares_overlap", "beyond the watched batches", run(epoch, **CUT_SHORT), APART),
    Case(
        "sharded_too_often", "samples-left-out", sharing(HALVES, members=HALVES), sharing(HALVES, members=OVERLAPPING)
    ),
    Case("shares_overlap", "train.py:shuffle", shuffling("aa"), shuffling("ab")),
    Case("epoch_repeats", "itertools.cycle", compared(NextEpoch.REPLAYS), compared(NextEpoch.DIFFERS)),
    Case(
        "epoch_repeats",
        "the next epoch repeats",
        compared(NextEpoch.REPEATS),
        compared(NextEpoch.REPEATS, NextEpoch.ENDS_EARLIER),
    ),
    Case("epoch_repeats", "could not be followed", compared(), compared(NextEpoch.ENDS_WITH_THE_PASS)),
    Case("ranks_drift_apart", "skip", skipping((2, 5), ending={}), skipping((2, 2), ending={})),
    Case("ranks_drift_apart", "ranks-skip-different-batches", skipping((None, 3)), skipping((3, 3))),
    Case(
        "ranks_drift_apart",
        "uneven-inputs",
        skipping((None, None), (99, 100)),
        skipping((None, None), (99, 100), joined=True),
    ),
    Case(
        "evaluation_counts_padding",
        "1 sample twice",
        after_an_epoch(LoaderBuilt("train.py:validation", Sharding(2, padding=1))),
        after_an_epoch(LoaderBuilt("train.py:validation", Sharding(2, padding=-1))),
    ),
    # Shards that rotate between epochs, and a rank that evaluates all the data.
    Case("same_batches", "rank 1 trains on the batches of rank 0", fed(("bcdef", "abcde")), fed(("abcdef", "defabc"))),
    Case("same_batches", "only later", fed(("xyz", "abc"), ("abc", "")), fed(("xyz", "abc"), ("abcxyz", ""))),
    Case(
        "same_noise",
        "same-noise-on-all-ranks",
        before_steps(lambda rank: [NoiseDrawn("train.py:noise", 4, digest) for digest in "ab"]),
        before_steps(lambda rank: [NoiseDrawn("train.py:noise", 8, digest) for digest in "ab"]),  # to be sliced
    ),
    Case(
        "workers_draw_in_step",
        "dataset.rng",
        after_an_epoch(WorkersInStep(1, "dataset.rng")),
        after_an_epoch(WorkersInStep(2, "dataset.rng")),
    ),
]


def said(evidence, name):
    ruling = rulebook.apply(evidence, [rule for rule in rulebook.all_rules() if rule.examine.__name__ == name])
    found = ruling.findings + ruling.warnings
    return [f"{one.id}: {one.summary}: {one.location} {one.detail}. {one.advice}" for one in found] + [*ruling.limits]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}-{case.says}")
def test_a_rule_speaks_only_on_its_fault(case):
    [sentence] = said(case.fires, case.rule)
    assert case.says in sentence
    assert said(case.silent, case.rule) == []


def test_a_trainer_that_counts_each_ranks_own_tokens_is_told_its_flag():
    def script(rank):
        loss = LossReading((Term("Sum", False, 4, gradient=1 / (4 + rank), divided=1 / (4 + rank)),))
        return [TrainerSeen(False, counts=True, averages_tokens=False), backward(rank, loss=loss), step()]

    assert said(run(script), "only_the_global_batch_counts")[0].endswith(
        "Set average_tokens_across_devices=True in the TrainingArguments."
    )


def test_a_script_that_has_a_distributed_sampler_is_not_advised_to_get_one():
    assert "Give the loader a DistributedSampler" in said(sharing(OVERLAPPING, replicas=0), "shares_overlap")[0]
    assert "Give the loader a DistributedSampler" not in said(sharing(OVERLAPPING), "shares_overlap")[0]


@pytest.mark.parametrize(
    ("evidence", "says"),
    [
        (loading(ALIKE), "Give the loader a DistributedSampler"),
        (loading(ALIKE, in_lightning=True), "use_distributed_sampler=False"),
        (loading(ALIKE, dealt=2), "repeats samples on purpose"),
        (loading([ALIKE[0], [("ef", "45"), ("gh", "67")]]), "gives the ranks different batches"),
        (loading([ALIKE[0], [("ab", "45"), ("cd", "67")]]), "different indices"),
    ],
)
def test_the_advice_for_equal_inputs_fits_what_the_loader_gave(evidence, says):
    [sentence] = said(evidence, "same_batches")
    assert says in sentence


def test_skipping_is_a_finding_only_where_the_script_ends_with_its_loader():
    ending = EpochCompared(BEGAN, NextEpoch.ENDS_WITH_THE_PASS)
    assert [found.id for found in rulebook.apply(skipping((None, 3), then=[ending])).findings] == [SKIPS]
    assert [found.id for found in rulebook.apply(skipping((None, 3))).warnings] == [SKIPS]


def test_a_finding_names_the_real_ranks_of_the_replicas():
    evidence = loading(ALIKE)
    ranks = tuple(dataclasses.replace(rank, number=2 * rank.number) for rank in evidence.job.ranks)
    replicas = dataclasses.replace(evidence, job=dataclasses.replace(evidence.job, ranks=ranks))
    assert "ranks 0 and 2" in said(replicas, "same_batches")[0]


def streaming(labels_of_rank):
    """Each rank's inputs are its own, as after a random augmentation."""

    def script(rank):
        steps = []
        for number in range(10):
            rows = tuple(f"{rank}.{row} {labels_of_rank(rank)[row]}" for row in range(4 * number, 4 * number + 4))
            feed = Feed((ModuleInput(f"input {rank} {number}", 4),), loader=1)
            steps.append([BatchDrawn(1, 1, rows), backward(rank, feed=feed), step()])
        return [dataclasses.replace(BEGAN, iterable=True), steps]

    return run(script)


def drawn(seed, classes):
    return random.Random(seed).choices(range(classes), k=40)


@pytest.mark.parametrize(
    ("labels", "gaps"),
    [
        pytest.param(lambda rank: drawn(0, 1000), ["samples-unknown"], id="equal targets"),
        pytest.param(lambda rank: drawn(0, 2), ["samples-unknown"], id="equal labels of two classes"),
        pytest.param(lambda rank: drawn(rank, 2), [], id="own labels"),
        pytest.param(lambda rank: [1] * 40, [], id="a mask"),
        pytest.param(lambda rank: range(40), [], id="a counter"),
        pytest.param(lambda rank: [0, 2, 1] * 14, [], id="classes in turn"),
    ],
)
def test_streams_with_equal_labels_are_not_taken_for_different_samples(labels, gaps):
    rules = [rule for rule in rulebook.all_rules() if rule.examine.__name__ == "same_batches"]
    ruling = rulebook.apply(streaming(labels), rules)
    assert (ruling.findings, [gap.id for gap in ruling.gaps]) == ((), gaps)
