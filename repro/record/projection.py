"""Random projections, which stand for a large tensor in a few hundred numbers.

Both are linear and keep distances, so gradients can be added up and compared from their projections alone. They differ
in what decides an element's column and sign. By ``index``, the shards of a tensor add up to the whole if each knows
where it starts. By ``value``, any pieces add up, however a strategy has flattened, padded or cut them.

Each works through its tensor in chunks, so that a job which fills its device has room for it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

WIDTH = 251  # a prime, so that the rows of a weight matrix do not line up with it
_ROWS_AT_ONCE = 4096  # a million elements, or 8 MB in float64


@functools.lru_cache(maxsize=1024)
def signs(total: int, width: int, device: Any, dtype: Any) -> Any:
    """One for each row of a tensor of ``total`` elements, the same in every process."""
    generator = torch.Generator().manual_seed(total)  # the script's own random numbers stay as they are
    return (torch.randint(2, (-(-total // width),), generator=generator, device="cpu") * 2 - 1).to(device, dtype)


def by_index(flat: Any, dtype: Any, start: int = 0, total: int | None = None, width: int = WIDTH) -> Any:
    """Of the elements from ``start`` on, in a flattened tensor of ``total``. The sums are taken in ``dtype``."""
    by_row = signs(len(flat) if total is None else total, width, flat.device, dtype)
    folded = torch.zeros(width, dtype=dtype, device=flat.device)
    row, column = divmod(start, width)
    head = min(len(flat), -start % width)  # a shard may begin within a row, and end within another
    rows = (len(flat) - head) // width
    if head:
        folded[column : column + head] += by_row[row] * flat[:head].to(dtype)
        row += 1
    body, tail = flat[head : head + rows * width].view(rows, width), flat[head + rows * width :]
    with torch.autocast(flat.device.type, enabled=False):
        for first in range(0, rows, _ROWS_AT_ONCE):
            chunk = body[first : first + _ROWS_AT_ONCE].to(dtype)
            folded.addmv_(chunk.t(), by_row[row + first : row + first + len(chunk)])
    if len(tail):
        folded[: len(tail)] += by_row[row + rows] * tail.to(dtype)
    return folded


def by_value(gradient: Any, weight: Any, in_float16: bool) -> Any:
    """Each element of the gradient goes where the value of its weight says. Both are flat, and of one length.

    The value is taken in bfloat16, to which a master weight rounds as its copy in the model does. If the model is
    ``in_float16``, a master weight must first be rounded to that.
    """
    halves = torch.zeros(2 * WIDTH, dtype=torch.float32, device=gradient.device)
    for values, weights in zip(gradient.split(WIDTH * _ROWS_AT_ONCE), weight.split(WIDTH * _ROWS_AT_ONCE)):
        bits = (weights.half() if in_float16 else weights).bfloat16().view(torch.int16)
        places = bits.remainder(2 * WIDTH).to(gradient.device, torch.long)
        halves += torch.zeros_like(halves).index_add_(0, places, values.float())
    return halves[:WIDTH] - halves[WIDTH:]
