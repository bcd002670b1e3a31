"""The workloads that are built from a graph: the graph itself, or a chain of them for a pipeline to cut."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...core.cell import Cell
from ...core.graph import WIDTH, Graph
from ...core.pipeline_axis import BLOCKS
from . import graph_source
from .workload import Workload

_ROWS = 4


def _module(graph: Graph, result: str) -> Any:
    """The source holds only numbers and the project's own templates, whatever name a user has given."""
    lines = [
        "class Net(nn.Module):",
        "    def __init__(self):",
        "        super().__init__()",
        *(f"        {line}" for line in graph_source.layers(graph)),
        "    def forward(self, x, ids):",
        *(f"        {line}" for line in graph_source.forward(graph, "self.call({layer}, {a})")),
        f"        return {result}",
    ]
    names: dict[str, Any] = {"nn": nn, "torch": torch, "__name__": __name__}
    exec(compile("\n".join(lines), str(graph), "exec"), names)
    module = names["Net"]()
    module.call = _call
    return module


def _call(layer: Any, hidden: Any) -> Any:
    return layer(hidden)


def _checkpointing(options: Mapping[str, bool]) -> Callable[[Any, Any], Any]:
    return lambda layer, hidden: checkpoint(layer, hidden, **options)


class _OfAGraph(Workload):
    def __init__(self, graph: Graph, model: Any, count: int, cell: Cell) -> None:
        # FSDP2 would cast it if it came as an argument, and not from within the forward.
        dtype, batches = torch.bfloat16 if cell.gathers_in_bf16 else torch.float32, []
        for _ in range(count):
            x, ids, y = torch.randn(_ROWS, WIDTH), torch.randint(WIDTH, (_ROWS,)), torch.randn(_ROWS, WIDTH)
            batches.append((x.to(dtype), ids, y))
        super().__init__(model, batches)
        self._graph = graph

    def optimizers(self) -> list[Any]:
        if graph_source.has_a_sparse_layer(self._graph):  # decay cannot be added to a sparse gradient
            return [torch.optim.SGD(self.parameters(), lr=0.05)]
        return super().optimizers()

    @property
    def can_checkpoint(self) -> bool:
        return bool(self._graph.checkpointed)

    def _enable_checkpointing(self, options: Mapping[str, bool]) -> None:
        for module in self.model.modules():
            if hasattr(module, "call"):
                module.call = _checkpointing(options)


class GraphWorkload(_OfAGraph):
    def __init__(self, graph: Graph, count: int, cell: Cell) -> None:
        predictions, unused = graph_source.predictions(graph), graph_source.unused_outputs(graph)
        super().__init__(graph, _module(graph, f"[{', '.join(predictions)}], [{', '.join(unused)}]"), count, cell)

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        predictions, unused = self.model(batch[0], batch[1])
        return sum(F.mse_loss(prediction.float(), batch[2]) for prediction in predictions), *unused


class Blocks(nn.Module):
    """A part of a chain, or all of it. Each block keeps its number, and so its weights keep their names.

    It is no ``ModuleDict``, which older releases of FSDP2 refuse to shard.
    """

    def __init__(self, blocks: Mapping[int, Any]) -> None:
        super().__init__()
        for number, block in blocks.items():
            self.add_module(str(number), block)

    def forward(self, x: Any, ids: Any) -> Any:
        for block in self.children():
            x = block(x, ids)
        return x


class Chain(_OfAGraph):
    def __init__(self, graph: Graph, count: int, cell: Cell) -> None:
        blocks = [_module(graph, graph_source.result_of_a_block(graph)) for _ in range(BLOCKS)]
        if tied := graph_source.tied_block(cell):
            blocks[tied].layer1.weight = blocks[0].layer1.weight
        for number in graph_source.frozen_blocks(cell):
            blocks[number].requires_grad_(False)
        super().__init__(graph, Blocks(dict(enumerate(blocks))), count, cell)

    def losses(self, batch: Any, phase: int) -> tuple[Any, ...]:
        return (self.loss(self.model(batch[0], batch[1]), batch[2]),)

    @staticmethod
    def loss(output: Any, target: Any) -> Any:
        return F.mse_loss(output.float(), target)
