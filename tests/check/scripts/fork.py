"""Starts a script on forked ranks, as torchrun would, for the cost of one import of torch.

python fork.py [--ranks N] SCRIPT [ARGUMENT ...]
"""

import multiprocessing
import os
import runpy
import socket
import sys

import torch._dynamo  # every optimizer imports it

KEPT = []


def run(rank, world, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    torch.seed()
    # Never freed: torch can deadlock when DDP goes straight after the last collective.
    KEPT.append(runpy.run_path(sys.argv[0], run_name="__main__"))


if __name__ == "__main__":
    world = int(sys.argv[2]) if sys.argv[1] == "--ranks" else 2
    del sys.argv[: 3 if sys.argv[1] == "--ranks" else 1]
    # Stays bound until the ranks end, so that Linux gives the port to nobody else. Rank 0's store can still listen on
    # it, because both sockets have SO_REUSEADDR and this one never listens.
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=(r, world, port)) for r in range(world)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    sys.exit(any(rank.exitcode for rank in ranks))
