"""What the catalogue makes of an error."""

from __future__ import annotations

import re

from ... import catalogue
from ...catalogue import Bug
from ...catalogue.entries.fsdp import plain_tensor_meets_dtensor, sharded_weight_used
from ...core.events.backward import BackwardRan
from ...core.events.process import Error
from ...core.text import shortened
from ..causes.unused import UNUSED_BUGS, unused_parameter_bug
from ..evidence import Evidence

_LONGEST_SENTENCE = 400  # five lines of a terminal


def identify(error: Error, evidence: Evidence, clue: str = "") -> Bug | None:
    context = error.place.text + clue
    # A pipeline's stage raises an error of its own from any that its module raises.
    bugs = catalogue.candidates(error.text, context) or catalogue.candidates(error.causes, context)
    if plain_tensor_meets_dtensor.BUG in bugs:  # only FSDP2 makes a DTensor of a weight for part of the time
        return sharded_weight_used.BUG if error.under_fsdp2 else plain_tensor_meets_dtensor.BUG
    if bugs and bugs[0] in UNUSED_BUGS and evidence.of(BackwardRan):
        return unused_parameter_bug(evidence)
    return bugs[0] if bugs else None


def first_sentence(error: Error) -> str:
    """Or the last line of a traceback that the message opens with, as a distributed checkpoint's does."""
    sentence = re.split(r"(?<=[a-z]{2}\.) (?=[A-Z])", error.text, maxsplit=1)[0]
    if "Traceback (most recent call last)" in sentence:
        sentence = f"{error.type}: {error.message.strip().splitlines()[-1]}"
    return shortened(sentence, _LONGEST_SENTENCE)
