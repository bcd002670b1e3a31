import re

import pytest
from reported import (
    BROADCAST_ALONE,
    EMPTY_SHARD,
    ENDINGS,
    ERRORS,
    INPLACE,
    LISTEN,
    NEED_A_CLUE,
    NO_ID,
    NO_PARAMS,
    RECOMPUTED,
    SAME_MESH,
    fingerprints,
    keys,
    nccl,
    raised,
    summary,
    thread_died,
    torchrun,
    watchdog,
)

from repro import catalogue, explain
from repro.report import explain_text

CLOSED = "RuntimeError: [pair.cc:534] Connection closed by peer [127.0.0.1]:4000"
TIMED_OUT = "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 10000ms for recv operation to complete"
STORE_FAILED = ERRORS["rendezvous-unreachable"][2]
OLD_NCCL = "RuntimeError: NCCL error in: ProcessGroupNCCL.cpp:784, unhandled cuda error, NCCL version 2.7.8"
FORMS = {
    "pasted": str,
    "late": lambda error: "step 1 loss 0.5\n" * 300 + error,
    "job": lambda error: raised(CLOSED, rank=0) + raised(error) + torchrun(1),
    "unlabelled": lambda error: re.sub(r"\[rank\d\]: ", "", raised(error)) + torchrun(1),
}


def cases(table):
    found = []
    for bug, texts in table.items():
        found += [pytest.param(bug, text, id=f"{bug}-{number}") for number, text in enumerate(texts)]
    return found


def ids(log):
    return [bug.id for bug in explain.from_text(log).bugs]


def answer(log):
    return " ".join(explain_text.render(explain.from_text(log)).split())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("bug", "error"), cases(ERRORS))
def test_a_reported_error_is_named(bug, error, form):
    found = explain.from_text(FORMS[form](error))
    assert [each.id for each in found.bugs[:1]] == [bug]
    assert (found.earlier, found.later) == (None, None)


@pytest.mark.parametrize(("bug", "report"), cases(ENDINGS))
def test_a_signal_with_a_known_cause_is_named(bug, report):
    assert ids(raised(CLOSED, rank=0) + report) == [bug]


@pytest.mark.parametrize("bug", [*ERRORS, *ENDINGS])
def test_an_entry_links_a_report(bug):
    assert catalogue.find(bug).links


@pytest.mark.parametrize(
    ("log", "said", "unsaid"),
    [
        (raised(ERRORS["collective-shapes-differ"][0]), "rank 1 has shape [7, 4] and rank 0 has shape [8, 4]", "== 0"),
        (raised(ERRORS["duplicate-gpu"][0]), "torch.cuda.set_device", "before it"),
        (raised(ERRORS["port-in-use"][0]), "--master-port", " or: "),
        (raised(ERRORS["unscale-fp16-gradients"][0]), "trainable parameters in float32", " or: "),
        (raised(RECOMPUTED), "the recomputation {'shape': torch.Size([4, 20])", " or: "),
        (watchdog(1) + raised(NO_PARAMS.format(0)), "the first collective timed out", "different models"),
        (raised(nccl("Net : unheard of")), "it shows Net : unheard of", "cause"),
        (torchrun(-11, "SIGSEGV"), "SIGSEGV: native code used a bad address", "SIGKILL"),
        (summary(-7, "SIGBUS"), "--shm-size", "SIGKILL"),
        (torchrun(1), "only reports that a process failed", "SIGKILL"),
        (summary(1), "rank 1:", "SIGKILL"),
        (watchdog(9) + watchdog(9, 1, "BROADCAST", 6), "but rank 1 is in BROADCAST of size 6", "different shapes"),
        (watchdog(9) + watchdog(9, 1), "raise the timeout", "it shows"),
        (watchdog(9) + watchdog(11, 1, "BROADCAST"), "raise the timeout", "it shows"),
        (raised(ERRORS["checkpoint-holds-objects"][0]), "the file holds argparse.Namespace", " or: "),
        (raised(ERRORS["object-size-garbled"][0]), "Memory is not short", "micro-batches"),
        (raised(INPLACE.format("[64]]")), "broadcast_buffers=False", "unknown"),
        (raised(INPLACE.format("[4, 2]], which is output 0 of TBackward,")), "as in a GAN", "unknown"),
        (raised(NO_ID.format("Connection reset by peer")), "only a lost connection", "timed out"),
        (raised(NO_ID.format("Failed to recv, got 0 bytes.")), "only a lost connection", "timed out"),
        (f"{OLD_NCCL}\np2p.cc:9 NCCL WARN unheard of", "it shows NCCL WARN unheard of", "cause"),
        ("p2p.cc:9 NCCL WARN unheard of\n" + raised(OLD_NCCL), "it shows NCCL WARN unheard of", "cause"),
        ("p2p.cc:9 NCCL WARN unheard of\n" + raised("KeyError: 'labels'"), "KeyError", "unheard of"),
        ("Received 2 death signal, shutting down workers", "SIGINT: it was interrupted", "no error"),
        ("NCCL WARN NET/IB : unheard of\n" + torchrun(-11, "SIGSEGV"), "SIGSEGV: native code", "unheard of"),
    ],
)
def test_the_answer_uses_what_the_log_shows(log, said, unsaid):
    assert said in answer(log)
    assert unsaid not in answer(log)


@pytest.mark.parametrize(
    ("log", "bug"),
    [
        (raised(fingerprints(("ALLGATHER", [7]), ("ALLREDUCE", [8]))), "collective-mismatch"),
        (raised(fingerprints(("ALLREDUCE", [7]), ("ALLREDUCE", [7]))), "collective-mismatch"),
        (raised(fingerprints(("BROADCAST", [7]), ("ALLREDUCE", [8]))), "forward-on-one-rank"),
        (raised(NO_PARAMS.format(10)), "models-differ-across-ranks"),
        (watchdog(14) + torchrun(-6, "SIGABRT"), "collective-mismatch"),
        (watchdog(14) + raised(NO_PARAMS.format(10)), "collective-mismatch"),
        (raised(NO_PARAMS.format(10)) + watchdog(1), "models-differ-across-ranks"),
        (torchrun(-9, "SIGKILL") + watchdog(14), "rank-killed"),
        (watchdog(9, 0, size=28) + watchdog(9, 1, size=32), "collective-shapes-differ"),
        (watchdog(9, 0, size=1) + watchdog(9, 1, size=32), "collective-mismatch"),
        (watchdog(9, 0, "ALLREDUCE", 28) + watchdog(9, 1, "ALLREDUCE", 32), "collective-mismatch"),
        (watchdog(9, 0, "BROADCAST") + watchdog(9, 1, "ALLREDUCE"), "forward-on-one-rank"),
        (watchdog(9, 1, "BROADCAST") + watchdog(9, 2, "BROADCAST"), "collective-mismatch"),
        (raised(NEED_A_CLUE[1], frame=("c10d.py", "broadcast_object_list", "empty()")), "object-size-garbled"),
        (raised(STORE_FAILED, frame=("backend.py", "_call_store", "raise")), "rendezvous-host-left"),
        (ERRORS["rendezvous-host-left"][0] + "\n" + raised("RuntimeError: Broken pipe"), "rendezvous-host-left"),
        (
            "retrying: CUDA out of memory. Tried to allocate 1 GiB\n" + raised(RECOMPUTED),
            "recomputation-changes-tensors",
        ),
    ],
)
def test_a_near_miss_goes_to_its_own_bug(log, bug):
    assert ids(log)[0] == bug


@pytest.mark.parametrize(
    "log",
    [
        raised(keys("module.fc.bias", "module.head.bias")),
        raised(keys("fc.bias", "head.bias")),
        *map(raised, NEED_A_CLUE),
        raised("KeyError: 'labels'") + ERRORS["rendezvous-host-left"][0],
        raised("KeyError: 'labels'") + torchrun(-9, "SIGKILL"),
        raised("KeyError: 'labels'") + raised(STORE_FAILED, rank=2),
        f"[E socket.cpp:462] [c10d] {LISTEN}\n[W socket.cpp:426] (errno: 98 - Address already in use).",
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 69 got signal: 15",
    ],
)
def test_a_lookalike_gets_no_guess(log):
    assert ids(log) == []


@pytest.mark.parametrize(
    ("line", "quoted"),
    [
        (thread_died("CUDA error: uncorrectable ECC error"), "rank 3: CUDA error: uncorrectable ECC error"),
        ("  what():  std::bad_alloc", "std::bad_alloc"),
        ("Fatal Python error: Aborted", "Fatal Python error: Aborted"),
        ("run.sh: line 4: 71 Segmentation fault      (core dumped) python fit.py", "Segmentation fault"),
        ("slurmstepd: error: *** JOB 7 ON gpu7 CANCELLED DUE TO TIME LIMIT ***", "DUE TO TIME LIMIT"),
        ("fit.py: error: the following arguments are required: --data", "required: --data"),
        ("gpu7:71:90 [1] net_ib.cc:9 NCCL WARN NET/IB : unheard of", "NCCL WARN NET/IB : unheard of"),
    ],
)
def test_a_failure_outside_python_is_quoted(line, quoted):
    said = answer("step 1 loss 0.5\n" * 300 + line)
    assert said.startswith("unknown error")
    assert quoted in said


def test_the_watchdog_names_the_rank_where_no_prefix_does():
    found = explain.from_text(re.sub(r"\[rank\d\]:", "", watchdog(9, rank=2) + watchdog(9, rank=3, size=5)))
    assert (found.first.rank, found.peers) == (2, (3,))
    assert found.detail == "as collective 9, rank 2 is in ALLGATHER of size 1, but rank 3 is in ALLGATHER of size 5"


ASSIGNED = "RuntimeError: attempting to assign a gradient with dtype 'c10::BFloat16' to a tensor with "


@pytest.mark.parametrize(
    ("error", "function", "bug"),
    [
        (ASSIGNED + "dtype 'float'.", "foreach_reduce", "fsdp2-unfrozen-dtype"),
        (ASSIGNED + "grad_dtype 'Float'.", "foreach_reduce", "fsdp2-unfrozen-dtype"),
        (
            "RuntimeError: unsupported memory format option Contiguous",
            "compiled_accum_grad_hook",
            "python-reducer-sparse",
        ),
    ],
)
def test_a_general_error_is_named_only_where_the_bug_raises_it(error, function, bug):
    assert ids(raised(error, frame=("torch/inside.py", function, "call()"))) == [bug]
    assert ids(raised(error)) == []


def test_the_line_of_source_that_raises_is_not_the_error():
    frame = ("torch/amp/grad_scaler.py", "_unscale_grads_", 'raise ValueError("Attempting to unscale FP16 gradients.")')
    first = explain.from_text(raised(ERRORS["unscale-fp16-gradients"][0], frame=frame)).first
    assert (first.headline, first.location) == (ERRORS["unscale-fp16-gradients"][0], "/home/ml/fit.py:31")


@pytest.mark.parametrize(
    ("file", "function", "bug"),
    [
        ("nn/parallel/distributed.py", "_match_all_reduce_for_bwd_pass", "join-skip-unused"),
        ("distributed/optim/zero_redundancy_optimizer.py", "main_hook", "join-zero-accumulation"),
        ("nn/parallel/distributed.py", "compiled_accum_grad_hook", "python-reducer-join"),
        ("distributed/fsdp/_fully_shard/_fsdp_collectives.py", "foreach_reduce", "fsdp2-rank-branch"),
        ("distributed/fsdp/_fully_shard/_fsdp_collectives.py", "foreach_all_gather", "collective-mismatch"),
    ],
)
def test_where_a_rank_waits_tells_the_timeouts_apart(file, function, bug):
    assert ids(raised(TIMED_OUT, rank=0) + raised(TIMED_OUT, frame=(f"torch/{file}", function, "wait()")))[0] == bug


@pytest.mark.parametrize("bug", [*ERRORS, *ENDINGS])
def test_every_signature_has_a_log(bug):
    texts = [" ".join(text.split()) for text in {**ERRORS, **ENDINGS}[bug]]
    texts += [*NEED_A_CLUE, STORE_FAILED]
    for signature in catalogue.find(bug).signatures:
        assert any(re.search(signature, text) for text in texts), signature


@pytest.mark.parametrize(
    "error",
    [
        pytest.param("Expected a proper Tensor but got None (or an undefined Tensor in C++)", id="torch-2.13"),
        pytest.param('!bucket.lengths.empty() INTERNAL ASSERT FAILED at "reducer.cpp":527', id="torch-2.16"),
    ],
)
def test_a_sparse_gradient_under_join_is_known_in_each_wording(error):
    frame = "torch/nn/parallel/distributed.py", "main_hook", "self.reducer._get_zeros_like_grad_buckets()"
    assert ids(raised(f"RuntimeError: {error}", frame=frame))[0] == "join-sparse-gradient"


@pytest.mark.parametrize(
    ("error", "bug"),
    [
        ("RuntimeError: Expected sparse gradient to be defined.", "sparse-gradient-missing"),
        ("RuntimeError: Expected variable to have sparse gradient.", "sparse-weight-tied"),
        ("RuntimeError: params_.size() == rebuilt_param_indices_.size() INTERNAL ASSERT FAILED", "pipeline-ddp-assert"),
        (
            "RuntimeError: Missing key in checkpoint state_dict: optim.state.head.weight.step.",
            "dcp-misses-optimizer-state",
        ),
    ],
)
def test_an_error_that_a_hunt_has_met_is_named(error, bug):
    assert ids(raised(error)) == [bug]


def test_the_error_within_a_checkpoints_is_named_with_the_line_of_the_load():
    found = explain.from_text(EMPTY_SHARD)
    assert (ids(EMPTY_SHARD), found.earlier) == (["fsdp-empty-shard-load"], None)
    assert found.first.location == "/home/ml/fit.py:31"
    assert ids(EMPTY_SHARD.replace("param_groups.", "param_groups.0.lr.")) == []


def test_an_error_that_is_raised_again_with_the_same_message_is_one_error():
    clip = "torch/nn/utils/clip_grad.py", "_get_total_norm", "torch.stack(norms)"
    log = raised(f"ValueError: {SAME_MESH}") + raised(f"RuntimeError: {SAME_MESH}", frame=clip)
    assert (ids(log), explain.from_text(log).earlier) == (["clip-mixes-meshes"], None)


def test_a_timeout_in_a_load_is_put_down_to_set_state_dict_only():
    assert ids(BROADCAST_ALONE)[0] == "broadcast-load-hangs"
    assert ids(BROADCAST_ALONE.replace("in set_state_dict", "in set_model_state_dict"))[0] == "collective-mismatch"
