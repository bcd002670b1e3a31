import os
import pickle

import pytest

from repro.core.events.matrix import BatchesBuilt, NoLargeBatch
from repro.core.trace import Step, Stored, TraceWriter, read_trace


def test_events_come_back_typed_and_know_their_step(tmp_path):
    writer = TraceWriter(tmp_path, "t")
    for record in (BatchesBuilt(("a", "b")), Step({}), NoLargeBatch("ragged")):
        writer.write(record)
    trace = read_trace(tmp_path, "t")
    assert (trace.of(BatchesBuilt), trace.of(NoLargeBatch, step=0)) == ([BatchesBuilt(("a", "b"))], [])
    assert trace.of(NoLargeBatch, step=1) == [NoLargeBatch("ragged")]


def test_a_copied_trace_reads_the_values_beside_it(tmp_path):
    TraceWriter(tmp_path, "t").write(Step({"w": Stored("/elsewhere/t.bin", 0, (2,), "float32", "d", 1.0)}))
    assert read_trace(tmp_path, "t").steps[0].gradients["w"].path == str(tmp_path / "t.bin")


def test_a_record_that_a_kill_cut_short_anywhere_is_left_out(tmp_path):
    writer, path = TraceWriter(tmp_path, "t"), tmp_path / "t.trace"
    writer.write(NoLargeBatch("whole"))
    first = path.stat().st_size
    writer.write(NoLargeBatch("cut"))
    for size in reversed(range(first, path.stat().st_size)):
        os.truncate(path, size)
        assert read_trace(tmp_path, "t").of(NoLargeBatch) == [NoLargeBatch("whole")]


def test_a_trace_holds_only_our_own_data(tmp_path):
    with pytest.raises(TypeError, match="cannot hold a PosixPath"):
        TraceWriter(tmp_path, "t").write(NoLargeBatch(tmp_path))
    (tmp_path / "t.trace").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(TypeError, match=r"cannot hold a posix\.getcwd"):
        read_trace(tmp_path, "t")
