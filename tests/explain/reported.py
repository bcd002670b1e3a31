"""The errors that are reported most, in the wordings of old and new releases, and how a job's log surrounds them."""


def raised(error, rank=1, frame=("torch/distributed/c10d_logger.py", "wrapper", "return func(*args, **kwargs)")):
    file, function, code = frame
    text = (
        'Traceback (most recent call last):\n  File "/home/ml/fit.py", line 31, in main\n    step(batch)\n'
        f'  File "/env/lib/python3.12/site-packages/{file}", line 9, in {function}\n    {code}\n{error}'
    )
    return "".join(f"[rank{rank}]: {line}\n" for line in text.splitlines())


def summary(code, name=""):
    """torchrun's last words. Rank 0 would not stop, so torchrun killed it."""
    return (
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError:\n=====\nfit.py FAILED\n-----\nFailures:\n"
        "[1]:\n  time      : 2025-01-02_03:04:05\n  host      : gpu7\n  rank      : 0 (local_rank: 0)\n"
        "  exitcode  : -9 (pid: 70)\n  error_file: <N/A>\n  traceback : Signal 9 (SIGKILL) received by PID 70\n-----\n"
        "Root Cause (first observed failure):\n[0]:\n  time      : 2025-01-02_03:04:05\n  host      : gpu7\n"
        f"  rank      : 1 (local_rank: 1)\n  exitcode  : {code} (pid: 71)\n  error_file: <N/A>\n"
        f"  traceback : {f'Signal {-code} ({name}) received by PID 71' if name else '<N/A>'}\n=====\n"
    )


def torchrun(code, name=""):
    return (
        f"E0102 03:04:05.678 69 api.py:869] failed (exitcode: {code}) local_rank: 1 (pid: 71) of binary: python\n"
        'Traceback (most recent call last):\n  File "/env/bin/torchrun", line 8, in <module>\n    sys.exit(main())\n'
    ) + summary(code, name)


def nccl(reason, result="ncclSystemError: System call (e.g. socket, malloc) or external library call failed."):
    return f"torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275\n{result}\nLast error:\n{reason}"


def watchdog(number, rank=0, operation="ALLGATHER", size=1):
    return (
        f"[rank{rank}]:[E102 03:04:05.6 ProcessGroupNCCL.cpp:616] [Rank {rank}] Watchdog caught collective operation "
        f"timeout: WorkNCCL(SeqNum={number}, OpType={operation}, NumelIn={size}, NumelOut={4 * size}, "
        "Timeout(ms)=600000) ran for 600041 milliseconds before timing out.\n"
    )


def thread_died(reason):
    return (
        f"[E102 03:04:05.6 ProcessGroupNCCL.cpp:20] [Rank 3] NCCL watchdog thread terminated with exception: {reason}"
    )


def fingerprints(mine, theirs):
    one = "is running collective: CollectiveFingerPrint(SequenceNumber=8, OpType={}, TensorShape={}, TensorDtypes=Long)"
    head = "RuntimeError: Detected mismatch between collectives on ranks."
    return f"{head} Rank 1 {one.format(*mine)}, but Rank 0 {one.format(*theirs)}."


def keys(missing, unexpected):
    return (
        f'RuntimeError: Error(s) in loading state_dict for Net:\n\tMissing key(s) in state_dict: "{missing}".\n'
        f'\tUnexpected key(s) in state_dict: "{unexpected}".'
    )


LISTEN = "The server socket has failed to listen on any local network address."
NO_PARAMS = (
    "RuntimeError: DDP expects same model across all ranks, but Rank 1 has 12 params, while rank 0 has inconsistent "
    "{} params."
)
RECOMPUTED = (
    "torch.utils.checkpoint.CheckpointError: torch.utils.checkpoint: Recomputed values for the following tensors have "
    "different metadata than during the forward pass.\ntensor at position 3:\n"
    "saved metadata: {'shape': torch.Size([4, 10]), 'dtype': torch.float32, 'device': device(type='cpu')}\n"
    "recomputed metadata: {'shape': torch.Size([4, 20]), 'dtype': torch.float32, 'device': device(type='cpu')}"
)
INPLACE = (
    "RuntimeError: one of the variables needed for gradient computation has been modified by an inplace operation: "
    "[torch.FloatTensor {} is at version 2; expected version 1 instead."
)
NO_ID = (
    "torch.distributed.DistBackendError: [1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via "
    "c10d key-value store by key '0', but store->get('0') got error: {}"
)
# Errors that name their bug only beside its clue.
SAME_MESH = (
    "All operands in aten.stack.default must have the same mesh, but got DeviceMesh((dp=2), 'cpu', stride=(2,)) and "
    "DeviceMesh((dp=2, tp=2), 'cpu', stride=(2, 1))."
)
NEED_A_CLUE = [
    "RuntimeError: weight should have at least three dimensions",
    "RuntimeError: SymIntArrayRef expected to contain only concrete integers",
    "RuntimeError: Trying to create tensor with negative dimension -77: [-77]",
    f"RuntimeError: {SAME_MESH}",
]
EMPTY_SHARD = """\
Traceback (most recent call last):
  File "/home/ml/fit.py", line 31, in main
    dcp.load(state, checkpoint_id="checkpoint")
  File "/env/lib/python3.12/site-packages/torch/distributed/checkpoint/utils.py", line 221, in reduce_scatter
    raise result
torch.distributed.checkpoint.api.CheckpointException: CheckpointException ranks:dict_keys([1])
Traceback (most recent call last): (RANK 1)
  File "/env/lib/python3.12/site-packages/torch/distributed/checkpoint/utils.py", line 193, in reduce_scatter
    local_data = map_fun()
RuntimeError: Missing key in checkpoint state_dict: optimizer.param_groups.
"""
BROADCAST_ALONE = """\
Traceback (most recent call last):
  File "/env/site-packages/torch/distributed/checkpoint/state_dict.py", line 1542, in set_state_dict
    return _load_model_state_dict(model, model_state_dict, info)
  File "/env/site-packages/torch/utils/_contextlib.py", line 124, in decorate_context
    return func(*args, **kwargs)
  File "/env/site-packages/torch/distributed/checkpoint/state_dict.py", line 609, in _load_model_state_dict
    _broadcast_state_dict(
RuntimeError: [unbound_buffer.cc:129] Timed out waiting 6000ms for send operation to complete
"""
ERRORS = {
    "rendezvous-host-left": [
        "The node 'gpu8_70_0' has failed to shutdown the rendezvous 'j1' due to an error of type "
        "RendezvousConnectionError.",
        "The node 'gpu8_70_0' has failed to send a keep-alive heartbeat to the rendezvous 'j1' due to an error of type "
        "RendezvousConnectionError.",
    ],
    "object-size-garbled": ["torch.OutOfMemoryError: CUDA out of memory. Tried to allocate more than 1EB memory."],
    "device-side-assert": [
        "RuntimeError: CUDA error: device-side assert triggered",
        thread_died("CUDA error: device-side assert triggered"),
        "Loss.cu:250: nll_loss_forward: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0 && t < n_classes` failed.",
    ],
    "no-gpu-visible": [
        "ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!",
        "RuntimeError: No CUDA GPUs are available",
    ],
    "scaler-with-bfloat16": [
        "NotImplementedError: \"_amp_foreach_non_finite_check_and_unscale_cuda\" not implemented for 'BFloat16'"
    ],
    "saved-tensor-modified": [
        INPLACE.format("[4, 2]], which is output 0 of ReluBackward0,"),
        INPLACE.format("[8, 3, 4, 4]]"),
    ],
    "checkpoint-holds-objects": [
        "_pickle.UnpicklingError: Weights only load failed. This file can still be loaded, to do so you have two\n"
        "\tWeightsUnpickler error: Unsupported global: GLOBAL argparse.Namespace was not an allowed global by default."
    ],
    "plain-weights-into-shards": [
        "RuntimeError: aten.copy_.default: got mixed torch.Tensor and DTensor, need to convert all torch.Tensor",
        'RuntimeError: Error(s) in loading state_dict for FSDPNet:\n\tWhile copying the parameter named "fc.bias", an '
        "exception occurred : ('aten.copy_.default got mixed torch.Tensor and DTensor, need to convert all',).",
    ],
    "port-in-use": [
        f"torch.distributed.DistNetworkError: {LISTEN} port: 29500, name: EADDRINUSE, message: address already in use",
        f"RuntimeError: {LISTEN} The server socket has failed to bind to [::]:29500 (errno: 98 - Address already in "
        "use).",
        "RuntimeError: Address already in use",
    ],
    "launcher-missing": [
        "ValueError: Error initializing torch.distributed using env:// rendezvous: environment variable RANK "
        "expected, but not set",
        "KeyError: 'LOCAL_RANK'",
    ],
    "local-rank-argument": ["fit.py: error: unrecognized arguments: --local-rank=1"],
    "process-group-missing": [
        "ValueError: Default process group has not been initialized, please make sure to call init_process_group.",
        "AssertionError: Default process group is not initialized",
    ],
    "process-group-twice": ["ValueError: trying to initialize the default process group twice!"],
    "rendezvous-unreachable": [
        "TimeoutError: The client socket has timed out after 60s while trying to connect to (gpu7, 29400).",
        "DistNetworkError: The client socket has failed to connect to any network address of (gpu7, 29400).",
        "RendezvousConnectionError: The connection to the C10d store has failed. See inner exception for details.",
        "RuntimeError: connect() timed out.",
    ],
    "ranks-missing-at-start": [
        "torch.distributed.DistStoreError: Timed out after 601 seconds waiting for clients. 3/4 clients joined.",
        "RuntimeError: Timed out initializing process group in store based barrier on rank: 1, for key: k",
        "torch.distributed.elastic.rendezvous.api.RendezvousTimeoutError",
    ],
    "nccl-not-built": ["RuntimeError: Distributed package doesn't have NCCL built in"],
    "duplicate-gpu": [
        nccl("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 3b000", "ncclInvalidUsage: Invalid."),
        nccl("Multiple Ranks are using the same GPU/Partition."),
    ],
    "shared-memory-full": [
        nccl("Error while creating shared memory segment /dev/shm/nccl-a1b2c3 (size 9637888)"),
        "gpu7:71:90 [1] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-a1b2c3 to 9637892 bytes",
        "gpu7:71:90 [1] include/shm.h:28 NCCL WARN Call to posix_fallocate failed : No space left on device",
        "ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).",
        "RuntimeError: DataLoader worker (pid 80) is killed by signal: Bus error. It is possible that dataloader's "
        "workers are out of shared memory.",
    ],
    "wrong-network-interface": [
        nccl("Bootstrap : no socket interface found", "ncclInternalError: Internal check failed."),
        nccl("socketStartConnect: Connect to 172.17.0.1<40001> failed : Software caused connection abort"),
        nccl("socketPollConnect to 172.17.0.1<40001> failed with error No route to host"),
        nccl("ncclSocketInit: connecting to address  with family 7 is neither AF_INET(2) nor AF_INET6(10)"),
        "RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error",
        "RuntimeError: [enforce fail at device.cc:84] ifa != nullptr. Unable to find address for: eth0",
    ],
    "locked-memory-limit": [nccl("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory")],
    "first-collective-timeout": [
        NO_PARAMS.format(0),
        watchdog(1).removeprefix("[rank0]:"),
        NO_ID.format("Socket Timeout"),
        NO_ID.format("wait timeout after 600000ms"),
    ],
    "collective-shapes-differ": [
        fingerprints(("ALLGATHER", [7, 4]), ("ALLGATHER", [8, 4])),
        fingerprints(("BROADCAST", [7]), ("BROADCAST", [8])),
    ],
    "gpu-does-not-exist": ["torch.AcceleratorError: CUDA error: invalid device ordinal"],
    "tensors-on-two-devices": [
        "RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:1 and cpu!",
        "RuntimeError: module must have its parameters and buffers on device cuda:0 (device_ids[0])",
    ],
    "cpu-tensor-in-nccl": [
        "RuntimeError: No backend type associated with device type cpu",
        "RuntimeError: Tensors must be CUDA and dense",
    ],
    "cuda-after-fork": ["RuntimeError: Cannot re-initialize CUDA in forked subprocess."],
    "gpu-out-of-memory": [
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "RuntimeError: CUDA error: out of memory",
        thread_died("CUDA error: out of memory"),
        nccl("Cuda failure 2 'out of memory'", "ncclUnhandledCudaError: Call to CUDA function failed."),
    ],
    "driver-too-old": [
        nccl("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"),
        "RuntimeError: The NVIDIA driver on your system is too old (found version 11040).",
    ],
    "unscale-fp16-gradients": ["ValueError: Attempting to unscale FP16 gradients."],
    "scaler-without-gradients": ["AssertionError: No inf checks were recorded for this optimizer."],
    "unscale-twice": [
        "RuntimeError: unscale_() has already been called on this optimizer since the last update().",
        "RuntimeError: unscale_() is being called after step().",
    ],
    "recomputation-changes-tensors": [
        RECOMPUTED,
        "CheckpointError: A different number of tensors was saved during the original forward and recomputation.",
    ],
    "loss-without-graph": ["RuntimeError: element 0 of tensors does not require grad and does not have a grad_fn"],
    "state-dict-prefix": [keys("fc.bias", "module.fc.bias"), keys("_orig_mod.fc.bias", "fc.bias")],
    "checkpoint-file-incomplete": [
        "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory",
        "RuntimeError: PytorchStreamReader failed reading file data/12: file read failed",
    ],
    "attribute-behind-wrapper": ["AttributeError: 'DistributedDataParallel' object has no attribute 'generate'"],
    "fsdp-unit-mixed-dtypes": [
        "ValueError: Must flatten tensors with uniform dtype but got torch.bfloat16 and torch.float32",
        "ValueError: `FlatParameter` requires uniform dtype but got torch.float16 and torch.float32",
        "AssertionError: FSDP expects uniform original parameter dtype but got {torch.bfloat16, torch.float32}",
    ],
    "fsdp-unit-partly-frozen": [
        "ValueError: Must flatten tensors with uniform `requires_grad` when `use_orig_params=False`",
        "ValueError: `FlatParameter` requires uniform `requires_grad`",
    ],
    "fsdp-layer-class-missing": ["ValueError: Could not find the transformer layer class GPT2Block in the model."],
    "plain-tensor-meets-dtensor": [
        "RuntimeError: aten.add.Tensor: got mixed torch.Tensor and DTensor, need to convert all torch.Tensor",
    ],
    "optimizer-state-other-parameters": [
        "ValueError: loaded state dict contains a parameter group that doesn't match the size of optimizer's group",
        "ValueError: loaded state dict has a different number of parameter groups",
    ],
    "clip-mixes-meshes": [
        "RuntimeError: aten._foreach_norm.Scalar got mixed torch.Tensor and DTensor, need to convert all torch.Tensor "
        "to DTensor before calling distributed operators!"
    ],
    "deepspeed-rank-branch": [
        "RuntimeError: Detected a disagreement on list contents between rank0 and rank1: list length: 14"
    ],
    "sharded-weight-used": [
        "RuntimeError: 'weight' must be 2-D",
        "RuntimeError: aten.mm.default: got mixed torch.Tensor and DTensor, need to convert all torch.Tensor",
    ],
}
ENDINGS = {
    "rank-killed": [
        torchrun(-9, "SIGKILL"),
        summary(-9, "SIGKILL"),
        "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGKILL",
        "subprocess.CalledProcessError: Command '['python', 'fit.py']' died with <Signals.SIGKILL: 9>.",
        "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0. Some of the step tasks have been OOM Killed.",
    ],
    "terminal-closed": [
        "torch.distributed.elastic.multiprocessing.api.SignalException: Process 69 got signal: 1",
        "W0102 03:04:05.678 69 api.py:719] Received 1 death signal, shutting down workers",
    ],
}
