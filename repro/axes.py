"""The axes of the matrix and their values, however people spell them."""

from __future__ import annotations

import re
from collections.abc import Mapping

from .cell import AXES, WORKLOADS, Cell, Checkpointing, Precision, Word
from .errors import BadInput, unknown

# Far above any useful cell. They stop a typo from forking a thousand ranks.
MOST = {"accumulate_grad_batches": 256, "world_size": 128}

_SWITCH = {"false": False, "true": True, "no": False, "yes": True, "off": False, "on": True}
_SWITCH |= {"n": False, "y": True, "0": False, "1": True}
_ALSO: Mapping[str, Mapping[str, object]] = {
    "checkpointing": dict.fromkeys(("false", "no", "off", "null", "~"), Checkpointing.NONE),
    "precision": {
        **dict.fromkeys(("32", "fp32", "float32"), Precision.FP32),
        **dict.fromkeys(("bf16", "bfloat16"), Precision.BF16),
        **dict.fromkeys(("16", "fp16", "float16"), Precision.FP16),
    },
}
_FACTORY = re.compile(r"[^\W\d]\w*(\.\w+)*:\w+(\.\w+)*")


def plain(name: str) -> str:
    """A name without its letter case, separators and typographic quotes."""
    return re.sub(r"[\s_\-\u2010-\u2014]+", "", name.strip("\u2018\u2019\u201c\u201d")).lower()


def parse_axis(name: str, also: tuple[str, ...] = ()) -> str:
    for axis in (*AXES, *also):
        if plain(axis) == plain(name):
            return axis
    raise BadInput(unknown("axis", name, (*AXES, *also)))


def parse_value(axis: str, text: str) -> object:
    text = text.strip()
    default = getattr(Cell(), axis)
    if axis in MOST:
        number = re.fullmatch(r"\+?([0-9]{1,9})(\.0*)?", text)
        if not number or not 1 <= int(number[1]) <= MOST[axis]:
            raise BadInput(f"{axis} is {text[:80]!r}. Allowed: a whole number from 1 to {MOST[axis]}.")
        return int(number[1])
    if axis == "workload" and _FACTORY.fullmatch(text):
        return text
    choices: Mapping[str, object]
    if isinstance(default, bool):
        choices, shown = _SWITCH, ["false", "true"]
    elif isinstance(default, Word):
        choices = {member.value: member for member in type(default)}
        choices, shown = {**choices, **_ALSO.get(axis, {})}, list(choices)
    else:
        choices, shown = {name: name for name in WORKLOADS}, [*WORKLOADS, "MODULE:FACTORY"]
    for name, value in choices.items():
        if plain(name) == plain(text) and not text.startswith("-"):
            return value
    raise BadInput(unknown(f"{axis} value", text, shown))


def spell(value: object) -> str:
    """A value as ``matrix.yaml`` and ``--only`` take it."""
    return str(value).lower() if isinstance(value, bool) else str(value)
