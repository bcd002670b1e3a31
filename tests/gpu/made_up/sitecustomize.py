"""Gives the launcher's ranks made-up GPUs, on which they compute with the CPU and gloo.

MADE_UP_GPUS is how many. MADE_UP_FAULT is what is wrong with them. Each rank notes its visit in MADE_UP_LOG.
MADE_UP_SHARED_MEMORY is the size of /dev/shm in bytes.
"""

import os
import signal
import sys
import time
import types


def fault():
    return os.environ.get("MADE_UP_FAULT")


def selectors():
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(int(os.environ["MADE_UP_GPUS"])))))
    return listed.split(",") if listed else []


def properties(index):
    if fault() == "old_driver":
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
    if fault() == "driver_hangs":
        time.sleep(3600)
    return types.SimpleNamespace(name="Made-up", uuid=f"GPU-{selectors()[index]}", total_memory=80 * 2**30)


def set_device(device):
    from repro.launch.inside.rank import rank_context

    os.environ["MADE_UP_GPU"] = selectors()[int(device.partition(":")[2])]
    object.__setattr__(rank_context(), "device", "cpu")


def join(original, backend, **options):
    import torch.distributed as dist

    original("gloo", **options)
    if backend != "nccl":
        return
    if fault() == "nccl_fails":
        if os.environ.get("NCCL_DEBUG") == "WARN":
            print("node:1:1 [0] misc/shmutils.cc:87 NCCL WARN Error: failed to extend /dev/shm/nccl-x")
        raise RuntimeError("NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)")
    if fault() == "nccl_hangs":
        time.sleep(3600)
    if fault() == "nccl_adds_wrongly":
        dist.all_reduce = lambda tensor: None
    if "MADE_UP_SHARED_MEMORY" in os.environ:
        with open("shared-memory", "a") as users:
            print(os.getpid(), file=users)
        with open("shared-memory") as users:
            if 34 * 10**6 * sum(map(alive, users)) > int(os.environ["MADE_UP_SHARED_MEMORY"]):
                os.kill(os.getpid(), signal.SIGBUS)
    host = None if fault() == "no_sharing" else os.environ.get("NCCL_HOSTID")
    places = [None] * dist.get_world_size()
    dist.all_gather_object(places, (host, os.environ["MADE_UP_GPU"]))
    if len(set(places)) < len(places):
        raise RuntimeError("NCCL error: invalid usage. Last error: Duplicate GPU detected")
    if dist.get_rank() == 0 and "MADE_UP_LOG" in os.environ:
        with open(os.environ["MADE_UP_LOG"], "a") as log:
            print(os.getpid(), sum(map(alive, open(log.name))) + 1, file=log)  # noqa: SIM115


def alive(line):
    return os.path.exists(f"/proc/{line.split()[0]}")


if "server" in sys.orig_argv:
    import functools

    import torch

    # Only for the launcher's own question: torch would really try to use what it believes is there.
    torch.cuda.is_available = lambda: sys._getframe(1).f_code.co_name == "find_cards" and bool(selectors())
    torch.cuda.device_count = functools.lru_cache(lambda: len(selectors()))  # as up to torch 2.3
    torch.cuda.device_count()
    torch.cuda.get_device_properties = properties
    torch.cuda.set_device = set_device
    torch.cuda.mem_get_info = lambda: (79 * 2**30, 80 * 2**30)
    torch.distributed.is_nccl_available = lambda: True
    torch.distributed.init_process_group = functools.partial(join, torch.distributed.init_process_group)
