"""Sketches, one by one and many at once, of whole tensors and of shards."""

import itertools

import numpy
import pytest


@pytest.mark.parametrize("size", [1, 251, 252, 4096, 4097, 10_000])
def test_shards_add_up_and_a_book_agrees_with_single_sketches(size, tmp_path):
    import torch

    from repro.check.probes import sketch
    from repro.core.trace import Step, TraceWriter, read_trace

    values = torch.randn(size, generator=torch.Generator().manual_seed(size))
    whole, cuts = sketch.sketch(values), [0, 0, size // 7, size // 7 + size // 100, size // 2, size]
    parts = [sketch._fold(values[start:end], (start, end - start, size)) for start, end in itertools.pairwise(cuts)]
    assert torch.allclose(sum(parts), whole, atol=1e-4)
    assert float(whole.norm()) == pytest.approx(float(values.norm()), rel=0.3)

    writer = TraceWriter(tmp_path, "rank")
    book = sketch.Sketchbook({"first": torch.ones(3), "missing": None, "empty": torch.ones(0)}.items())
    book.add("twice", values)
    book.add("twice", values)
    writer.write(
        Step(book.store(writer), sketch.Sketchbook([("zero", 0 * values), ("one", values)]).store(writer, False))
    )
    writer.close()
    [read] = read_trace(tmp_path, "rank").steps
    assert (read.gradients["missing"], read.gradients["empty"].norm, list(read.before)) == (None, 0, ["one"])
    assert numpy.allclose(read.gradients["twice"].load(), 2 * whole.numpy(), atol=1e-4)
    assert read.before["one"].norm == pytest.approx(float(whole.norm()), rel=1e-5)
