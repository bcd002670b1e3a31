"""A graph as the source of a module. A rank runs this source and ``export`` prints it, so the two cannot differ."""

from __future__ import annotations

from ...core.cell import Cell
from ...core.graph import KINDS, Graph, is_a_graph, parse

# The built-in workloads that a graph can spell. Under a pipeline, each block of the chain is that graph.
AS_GRAPHS = {
    "mlp": parse("graph.linear0.tanh1.linear2"),
    "shared_block": parse("graph.linear0.tanh1.linear2.tanh3.reuse4_3"),
    "unused_branch": parse("graph.linear0.tanh1.linear2.unused"),
    "tied": parse("graph.linear0.tanh1.linear2"),  # the tie is between two blocks
    "sparse_embedding": parse("graph.linear0.sparse.mul1_2.linear3"),
    "sparse_sum": parse("graph.linear0.sparse.add1_2.linear3"),
    "frozen_input": parse("graph.frozen0.tanh1.linear2.tanh3.linear4"),  # a pipeline's first stage is frozen whole
}
_ALWAYS_A_GRAPH = ("sparse_sum", "frozen_input")


def graph_of(cell: Cell) -> Graph | None:
    """Unless the cell's model is written by hand."""
    if is_a_graph(cell.workload):
        return parse(cell.workload)
    return AS_GRAPHS.get(cell.workload) if cell.is_a_pipeline or cell.workload in _ALWAYS_A_GRAPH else None


def tied_block(cell: Cell) -> int:
    """Of a chain: the one whose first layer has the first block's weight, or 0. One rank holds them both."""
    return cell.pipeline.last_block_of_the_first_rank if cell.workload == "tied" else 0


def frozen_blocks(cell: Cell) -> range:
    return cell.pipeline.blocks_of(0) if cell.workload == "frozen_input" else range(0)


def has_a_sparse_layer(graph: Graph) -> bool:
    return any(step.kind == "sparse" for step in graph.steps)


def layers(graph: Graph) -> list[str]:
    """The lines of ``__init__``."""
    lines = []
    for number, step in graph.numbered():
        if KINDS[step.kind].layer:
            lines.append(f"self.layer{number} = {KINDS[step.kind].layer}")
        if step.kind == "tied":
            lines.append(f"self.layer{number}.weight = self.layer{step.numbers[1]}.weight")
    return lines


def forward(graph: Graph, checkpointed: str = "") -> list[str]:
    """The lines that make each value ``h<N>`` from ``x`` and ``ids``.

    ``checkpointed`` is the call of a layer that can be checkpointed, with ``{layer}`` and ``{a}`` in it.
    """
    lines = []
    for number, step in graph.numbered():
        kind = KINDS[step.kind]
        if kind.ends:
            continue
        template = "{layer}(ids)" if graph.looks_up(number) else kind.forward
        if checkpointed and number in graph.checkpointed:
            template = checkpointed
        inputs = dict(zip("ab", map(value, step.inputs)))
        lines.append(f"h{number} = " + template.format(layer=f"self.layer{graph.layer_of(number)}", **inputs))
    return lines


def value(number: int) -> str:
    return f"h{number}" if number else "x"


def predictions(graph: Graph) -> list[str]:
    """Each has a term in the loss."""
    return [value(number) for number in (graph.prediction, *graph.named_by("loss"))]


def unused_outputs(graph: Graph) -> list[str]:
    return [value(number) for number in graph.named_by("out")]


def result_of_a_block(graph: Graph) -> str:
    """The input is added, so that every block of a chain gets a gradient whatever the graph."""
    return f"x + torch.tanh({' + '.join(predictions(graph))})"
