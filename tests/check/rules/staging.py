"""Builds evidence without ranks. By default it is of a sound script: two ranks that train one parameter, ``w``.

A script is a function from a rank's number to its records, in which lists may nest:

    run(lambda rank: [backward(rank), Clipped(...), step()])
"""

import dataclasses

import numpy

from repro.check.evidence import arrange
from repro.check.watched import Rank, WatchedJob
from repro.core.events.backward import BackwardRan, Expecting, Feed, LossReading, ModuleInput, Term, WrapperState
from repro.core.events.data import BatchDrawn, PassBegan, Sharding
from repro.core.events.model import Wrapped
from repro.core.events.process import Error, Frame, Place, Status
from repro.core.events.updates import StepBegan
from repro.core.stored import InMemory
from repro.core.trace import Moment, Step, Trace
from repro.launch.supervisor import Stop

OWN = ((2.0, 0.0, 0.0), (0.0, 4.0, 0.0))  # each rank's own gradient
MEAN = (1.0, 2.0, 0.0)
ONES = (1.0, 1.0, 1.0)
WRAP = Wrapped(1, "train.py:wrap", ("w",), ("w",), ranks=2)


def w(values):
    return {"w": InMemory.of(numpy.array(values, dtype=float))}


def mean_over(count=4, times=1.0, **reading):
    return LossReading((Term("Mean", True, count, gradient=times, location="train.py:loss"),), **reading)


def backward(rank, own=None, after=MEAN, batch=0, expecting=Expecting.SYNC, **changes):
    sound = BackwardRan(
        number=0,
        location="train.py:backward",
        own=w(own or OWN[rank]),
        after=w(after),
        loss=mean_over(),
        feed=Feed((ModuleInput(f"batch {batch} of rank {rank}", 4),), loader=1),
        wrappers={1: WrapperState(expecting, forward="train.py:forward")},
    )
    return dataclasses.replace(sound, **changes)


def step(gradient=MEAN, before=ONES, after=(0.9, 0.8, 1.0), rate=0.1, trainable=("w",), **began):
    return [
        StepBegan("train.py:step", "train.py:optimizer", trainable, **began),
        Step(w(gradient), w(before), w(after), learning_rates=(rate,)),
    ]


def sound(rank):
    return [backward(rank), step()]


def accumulated(rank, *losses, **changes):
    """One step over a micro-batch for each loss."""
    total = tuple(len(losses) * value for value in MEAN)
    backwards = []
    for batch, loss in enumerate(losses):
        carried = w(OWN[rank]) if batch else {}
        backwards.append(backward(rank, after=total, batch=batch, loss=loss, carried=carried, **changes))
    return [backwards, step(total)]


def epoch(rank, batches=None, number=1, workers=0, **sharding):
    """A pass over a loader, with a step for each batch but the last, which may be padded. A letter is a sample."""
    batches = batches or (["ab", "cd"], ["ef", "gh"])[rank]
    sampler = Sharding(**{"replicas": 2, "plain": True, "shuffled": True, **sharding})
    records = [PassBegan(1, "train.py:loader", len(batches) + 1, sampler, workers=workers)]
    for batch in batches:
        records += [BatchDrawn(1, number, tuple(batch)), sound(rank)]
    return records


def raised(message, time=1.0, errno=None, **status):
    error = Error("RuntimeError", message, Place(location="train.py:raise"), time, errno)
    return {"error": error, "place": error.place, "status": Status(**status)}


def waiting_in(function, **status):
    home = {"backward": "autograd/graph", "_sync_buffers": "nn/parallel/distributed"}.get(function, "distributed/c10d")
    place = Place((Frame(f"/site-packages/torch/{home}.py", 1, function),), f"train.py:{function}")
    return {"place": place, "status": Status(**status)}


def _flat(records):
    for record in records:
        yield from _flat(record) if isinstance(record, list) else [record]


def _trace(records):
    steps, moments, backwards = [], [], 0
    for record in _flat(records):
        if isinstance(record, BackwardRan):
            backwards += 1
            record = dataclasses.replace(record, number=backwards)
        if isinstance(record, Step):
            steps.append(record)
        else:
            moments.append(Moment(len(steps), record))
    return Trace(tuple(steps), tuple(moments))


def run(script=sound, ends=({"finished": True},) * 2, wrap=WRAP, stop=Stop.EXITED, **job):
    """``ends`` has, for each rank that was watched, how it ended."""
    ranks = tuple(Rank(rank, 2, _trace([wrap or [], script(rank)]), **end) for rank, end in enumerate(ends))
    return arrange(WatchedJob(ranks, stop, timeout=600, **job))
