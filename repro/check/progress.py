"""Says how far the watched job has come, in plain lines that suit a terminal and a CI log alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..core.events.nodes import NodeState
from ..core.events.sandbox import RefusedConnection

_SECONDS_BETWEEN_STEPS = 3.0  # a fast script would otherwise print a line for each
_SECONDS_OF_SILENCE = 20.0  # after this long, a user starts to wonder whether it hangs
_MOST_HOSTS = 5  # the result names the others


class StepReporter:
    def __init__(self, say: Callable[[str], None], wanted: int) -> None:
        self._say, self._wanted = say, wanted
        self._steps, self._spoke = 0, 0.0
        self._hosts_told = 0

    def refused(self, connections: Sequence[RefusedConnection]) -> None:
        """All so far. A client may retry for minutes, and the user should not have to wait to learn why."""
        for connection in connections[self._hosts_told : _MOST_HOSTS]:
            self._say(f"refused a connection of {connection.program} to {connection.host}")
        self._hosts_told = len(connections)

    def update(self, node: NodeState, seconds: float) -> None:
        """``seconds`` have passed since the job was started."""
        steps = min((heartbeat.status.steps for heartbeat in node.running), default=0)
        silence = seconds - self._spoke
        milestone = not self._steps or steps == self._wanted
        if steps > self._steps and (milestone or silence >= _SECONDS_BETWEEN_STEPS):
            self._say(f"optimizer step {steps} of {self._wanted} ({seconds:.0f} s)")
        elif silence >= _SECONDS_OF_SILENCE:
            self._say(f"{_waiting(node, steps)} ({seconds:.0f} s)")
        else:
            return
        self._steps, self._spoke = steps, seconds


def _waiting(node: NodeState, steps: int) -> str:
    if not node.running and node.ranks:
        return f"waiting for all {node.world} ranks to start, each under a check"
    if not node.running:
        return "waiting for the ranks to start"
    # The rank that the others wait for is the one outside a collective.
    line = min((heartbeat.place for heartbeat in node.running), key=lambda place: bool(place.collective)).location
    return f"waiting for optimizer step {steps + 1}" + (f", at {line}" if line else "")
