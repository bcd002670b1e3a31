"""Spreads the ranks of each job over the nodes of a torchrun job.

torchrun starts the same command on every node and supplies the store. Node 0 is the head: it sends each
job to the others, and gets their reports and files back over the same connection, so no disk is shared.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import AuthenticationError, connection
from pathlib import Path
from typing import Any

from ..core.errors import CannotRun
from . import connections
from .group import GRACE, RankReport
from .inside.job import Job, Named, Store
from .launcher import Launcher
from .server import ForkServer
from .supervisor import supervise

_RENDEZVOUS_SECONDS = 600.0  # another node may be building its stack
_SILENCE_SECONDS = 120.0  # beyond a job's timeout, before a node counts as lost
_ADVICE = "See that node's log, then run the job again with --resume."


@dataclass(frozen=True)
class Node:
    """This process's place in a torchrun job. Of a node's workers, one runs the fork server for all its ranks."""

    index: int
    count: int
    speaks_for_its_machine: bool
    store: Store
    agent: int

    def check_agent(self) -> None:
        # A killed agent leaves its workers running.
        if os.getppid() != self.agent:
            raise CannotRun(f"lost the torchrun agent of node {self.index}. {_ADVICE}")


def node_of_this_process() -> Node | None:
    """``None`` unless torchrun started this command."""
    environ = os.environ
    if "TORCHELASTIC_RUN_ID" not in environ:
        return None
    if environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        raise CannotRun("this rendezvous does not share torchrun's store. Use --master-addr and --node-rank.")
    prefix = f"ddp-repro/{environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    store = Store(environ["MASTER_ADDR"], int(environ["MASTER_PORT"]), prefix)
    return Node(
        int(environ["GROUP_RANK"]), int(environ["GROUP_WORLD_SIZE"]), environ["LOCAL_RANK"] == "0", store, os.getppid()
    )


def _meet(launcher: Launcher, node: Node, message: str | None) -> str:
    call = Named(".launch.inside.rendezvous:exchange"), node.store, message, _RENDEZVOUS_SECONDS
    launch = launcher.run(*call, world_size=1, group=False, backend="gloo", timeout=_RENDEZVOUS_SECONDS + 10)
    if launch.failures:
        raise CannotRun(f"node {node.index} did not meet node 0 in torchrun's store: {launch.failures[0].text}")
    return launch.values()[0]


def _receive(link: connection.Connection, node: Node) -> Any:
    while not link.poll(0.25):
        node.check_agent()
    return link.recv()


def _run_share(launcher: Launcher, link: connection.Connection, job: Job, ranks: Sequence[int], node: Node) -> None:
    with launcher.folder() as folder:
        with launcher.ranks(job, ranks, folder, link.fileno()) as group:
            supervise(group, job.timeout)
            link.send(group.succeeded)
            _receive(link, node)  # the ranks stay up until those of every node have ended
            reports = group.finish()
        link.send(reports)
        connections.send_files(link, folder)


def _work(launcher: Launcher, link: connection.Connection, node: Node) -> None:
    with link:
        while (order := _receive(link, node)) is not None:
            job, ranks, modules = order
            launcher.preload(optional=modules)
            link.send(None)  # no rank's timeout starts before every node has done its imports
            _receive(link, node)
            _run_share(launcher, link, job, ranks, node)


def _gpu_keys(launcher: Launcher) -> list[str]:
    return [gpu.key for gpu in launcher.gpus] if launcher.environment.backend == "nccl" else []


def serve(launcher: Launcher, node: Node) -> None:
    """Run this node's share of every job, until the head is done."""
    environment = launcher.environment
    port, key = _meet(launcher, node, None).split()
    try:
        link = connections.call(node.store.host, int(port), key, int(_RENDEZVOUS_SECONDS))
        link.send((node.index, environment, _gpu_keys(launcher)))
        _work(launcher, link, node)
    except (EOFError, OSError) as error:
        why = str(error) or "it closed the connection"
        raise CannotRun(f"node {node.index} lost node 0 at {node.store.host} ({why}). {_ADVICE}") from None


class Head(Launcher):
    """A launcher whose process groups span the nodes, one job at a time. Other jobs stay on this node."""

    def __init__(self, backend: str, python: Path | None, node: Node) -> None:
        super().__init__(backend, python)
        self._node, self.nodes = node, node.count
        self._gpus_of_nodes: list[str] = []
        self._links: dict[int, connection.Connection] = {}
        self._modules: dict[str, None] = {}
        self._jobs = itertools.count()
        self._turn = threading.Lock()
        self._own_share: threading.Thread | None = None

    def __enter__(self) -> Head:
        try:
            self._gather()
        except BaseException:
            self.close()
            raise
        ours, theirs = connection.Pipe()
        self._links[0] = ours

        def work() -> None:
            with contextlib.suppress(Exception):  # its link closes, which the head reports
                _work(self, theirs, self._node)

        self._own_share = threading.Thread(target=work, daemon=True)
        self._own_share.start()
        return self

    def __exit__(self, *error: object) -> None:
        for link in self._links.values():
            with contextlib.suppress(OSError), link:
                if error[0] is None:
                    link.send(None)
        if self._own_share:
            self._own_share.join(30)
        self.close()

    @property
    def slots(self) -> int:
        return 1

    @property
    def gpu_count(self) -> int:
        return len(set(self._gpus_of_nodes))

    def preload(self, required: Any = (), optional: Any = ()) -> ForkServer:
        self._modules = {**self._modules, **dict.fromkeys((*required, *optional))}
        return super().preload(required, optional)

    def _gather(self) -> None:
        key, deadline = secrets.token_hex(32), time.monotonic() + _RENDEZVOUS_SECONDS
        self._gpus_of_nodes += _gpu_keys(self)
        # Only on the address that torchrun's own traffic uses.
        with socket.create_server((self._node.store.host, 0), backlog=self._node.count) as listener:
            listener.settimeout(0.25)
            _meet(self, self._node, f"{listener.getsockname()[1]} {key}")
            while len(self._links) < self._node.count - 1:
                self._node.check_agent()
                if time.monotonic() > deadline:
                    absent = [str(index) for index in range(1, self._node.count) if index not in self._links]
                    raise CannotRun(
                        f"node {', '.join(absent)} did not reach {listener.getsockname()[0]}. Give torchrun's "
                        "--master-addr an address of node 0 that every node can reach."
                    )
                with contextlib.suppress(OSError, AuthenticationError, EOFError):
                    link = connections.admit(listener, key)
                    index, theirs, gpus = link.recv()
                    self._gpus_of_nodes += gpus
                    self._links[index] = link
                    if mixed := self.environment.differences(theirs):
                        raise CannotRun(f"nodes 0 and {index} have different stacks: {mixed}. Install one on all.")

    def _tell(self, index: int, message: object) -> None:
        with contextlib.suppress(OSError):  # the next answer that is due reports it
            self._links[index].send(message)

    @contextlib.contextmanager
    def _reading_from(self, index: int) -> Iterator[None]:
        """Turns a broken connection into an error that names the node."""
        try:
            yield
        except (EOFError, OSError):
            self._node.check_agent()
            raise CannotRun(f"lost node {index}: its worker or its torchrun agent ended. {_ADVICE}") from None

    def _hear(self, nodes: Sequence[int], seconds: float, until_failure: bool = False) -> dict[int, Any]:
        """The next message of each node. With ``until_failure``, give up on the rest soon after a ``False``."""
        heard: dict[int, Any] = {}
        deadline, failed = time.monotonic() + seconds, False
        while waiting := {self._links[index]: index for index in nodes if index not in heard}:
            self._check_cancelled()
            self._node.check_agent()
            if time.monotonic() > deadline:
                if failed:
                    break
                raise CannotRun(f"lost node {min(waiting.values())}: no answer in {seconds:.0f} s. {_ADVICE}")
            ready = connection.wait(list(waiting), 0.05)
            for link, index in waiting.items():
                if link in ready:
                    with self._reading_from(index):
                        heard[index] = link.recv()
            if until_failure and not failed and False in heard.values():
                deadline, failed = time.monotonic() + GRACE, True
        return heard

    def carry_out(self, job: Job, folder: Path | None) -> list[RankReport]:
        if not job.group:
            return super().carry_out(job, folder)
        shares: dict[int, list[int]] = {}
        for rank in range(job.world_size):
            shares.setdefault(rank * self._node.count // job.world_size, []).append(rank)
        nodes = list(shares)
        with self._turn, self.folder() as discarded:
            store = dataclasses.replace(self._node.store, prefix=f"{self._node.store.prefix}/{next(self._jobs)}")
            spread = dataclasses.replace(job, store=store, crowded=self.gpu_count < len(self._gpus_of_nodes))
            for index, ranks in shares.items():
                self._tell(index, (spread, ranks, list(self._modules)))
            self._hear(nodes, _RENDEZVOUS_SECONDS)
            for index in nodes:
                self._tell(index, "start")
            settled = self._hear(nodes, job.timeout + _SILENCE_SECONDS, until_failure=True)
            for index in nodes:
                self._tell(index, "stop")
            self._hear([index for index in nodes if index not in settled], _SILENCE_SECONDS)
            answers = self._hear(nodes, job.timeout + _SILENCE_SECONDS)
            for index in nodes:
                with self._reading_from(index):
                    connections.receive_files(self._links[index], folder or discarded)
        return sorted(itertools.chain(*answers.values()), key=lambda report: report.rank)
