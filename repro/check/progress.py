"""Says how far the watched job has come, in plain lines that suit a terminal and a CI log alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..core.events.process import Pulse

_SECONDS_BETWEEN_STEPS = 3.0  # a fast script would otherwise print a line for each
_SECONDS_OF_SILENCE = 20.0  # after this long, a user starts to wonder whether it hangs


class StepReporter:
    def __init__(self, say: Callable[[str], None], wanted: int) -> None:
        self._say, self._wanted = say, wanted
        self._steps, self._spoke = 0, 0.0

    def update(self, ranks: Sequence[Pulse], seconds: float) -> None:
        """``seconds`` have passed since the job was started."""
        steps = min((pulse.status.steps for pulse in ranks), default=0)
        silence = seconds - self._spoke
        milestone = not self._steps or steps == self._wanted
        if steps > self._steps and (milestone or silence >= _SECONDS_BETWEEN_STEPS):
            self._say(f"optimizer step {steps} of {self._wanted} ({seconds:.0f} s)")
        elif silence >= _SECONDS_OF_SILENCE:
            self._say(f"{_waiting(ranks, steps)} ({seconds:.0f} s)")
        else:
            return
        self._steps, self._spoke = steps, seconds


def _waiting(ranks: Sequence[Pulse], steps: int) -> str:
    if not ranks:
        return "waiting for the ranks to start"
    line = ranks[0].place.location
    return f"waiting for optimizer step {steps + 1}" + (f", at {line}" if line else "")
