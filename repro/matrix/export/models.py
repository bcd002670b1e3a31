"""A workload as source: a model whose forward returns its loss, and a function that makes its batches."""

from __future__ import annotations

from dataclasses import dataclass

from ...core.cell import Cell, Checkpointing
from ...core.graph import WIDTH, Graph
from ...core.pipeline_axis import BLOCKS, MICRO_BATCHES
from ...core.traits import Traits
from ..training import graph_source
from .source import Source


@dataclass(frozen=True)
class Recipe:
    """``layers`` are added to the usual three, and ``loss`` follows the features ``h``. ``batch`` makes the inputs.

    With two ``backwards`` a micro-batch, the forward is told which ``part`` of the loss to return. One that
    ``returns_more`` has the loss first.
    """

    layers: tuple[str, ...] = ()
    loss: tuple[str, ...] = ("return mse_loss(self.output(h).float(), y)",)
    batch: str = "*torch.randn(2, 4, 8, generator=seed)"
    takes: str = "x, y"
    block_runs: int = 1
    backwards: int = 1
    networks: tuple[str, ...] = ("model",)  # each has an optimizer
    toggles: bool = False
    sparse: bool = False
    routes: bool = False
    ties_weights: bool = False
    returns_more: bool = False
    can_checkpoint: bool = True

    @property
    def traits(self) -> Traits:
        return Traits(
            backwards=self.backwards, sparse=self.sparse, graph_changes=self.routes, can_checkpoint=self.can_checkpoint
        )


def _routed(expert: str) -> Recipe:
    return Recipe(
        layers=("self.experts = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])",),
        loss=("return mse_loss(self.output(self.experts[expert](h)).float(), y)",),
        batch=f"{Recipe.batch}, {expert}",
        takes="x, y, expert",
        routes=True,
    )


def _gan(toggles: bool) -> Recipe:
    fake = "fake" if toggles else "fake.detach()"
    return Recipe(
        layers=("self.critic = nn.Linear(8, 1)",),
        loss=(
            "fake = self.output(h)",
            "if part == 0:",
            "    return mse_loss(self.critic(fake).float(), torch.ones(4, 1))",
            f"return mse_loss((self.critic(y + 2) - self.critic({fake}) / 2).float(), torch.ones(4, 1))",
        ),
        backwards=2,
        networks=("nn.ModuleList([model.input, model.block, model.output])", "model.critic"),
        toggles=toggles,
    )


_RECIPES = {
    "mlp": Recipe(),
    "shared_block": Recipe(block_runs=2),
    "unused_branch": Recipe(layers=("self.unused = nn.Linear(8, 8)",)),
    "bert": Recipe(batch="torch.randint(64, (4, 12), generator=seed), torch.randint(2, (4,), generator=seed)"),
    "gan_detach": _gan(toggles=False),
    "gan_toggle": _gan(toggles=True),
    "two_losses": Recipe(
        layers=("self.second = nn.Linear(8, 8)",),
        loss=("return mse_loss((self.output, self.second)[part](h).float(), y)",),
        backwards=2,
    ),
    "branch_by_rank": _routed("rank % 2"),
    "branch_by_micro_batch": _routed("index % 2"),
    "tied": Recipe(layers=("self.output.weight = self.block.weight",), ties_weights=True),
    "sparse_embedding": Recipe(
        batch="torch.randint(32, (4,), generator=seed), torch.randn(4, 8, generator=seed)", sparse=True
    ),
}


def recipe_of(cell: Cell) -> Recipe:
    graph = graph_source.graph_of(cell)
    if not graph:
        return _RECIPES[cell.workload]
    rows = 4 * MICRO_BATCHES if cell.is_a_pipeline else 4
    values = f"torch.randn({rows}, {WIDTH}, generator=seed)"
    return Recipe(
        batch=f"{values}, torch.randint({WIDTH}, ({rows},), generator=seed), {values}",
        sparse=graph_source.has_a_sparse_layer(graph),
        ties_weights=cell.workload == "tied" or bool(graph.named_by("tied")),
        returns_more=bool(graph.named_by("out")),
        can_checkpoint=bool(graph.checkpointed),
    )


def write_model(source: Source, cell: Cell) -> None:
    graph = graph_source.graph_of(cell)
    if graph:
        source.needs("from torch.nn.functional import mse_loss")
        (_write_chain if cell.is_a_pipeline else _write_graph)(source, cell, graph)
    else:
        _write_by_recipe(source, cell)
    with source.definition("def batch(index, rank)"):
        source.write("seed = torch.Generator().manual_seed(index * RANKS + rank)")
        source.write(f"return [{recipe_of(cell).batch}]")
    if cell.resumes:
        with source.definition("def take(sample)"):
            source.write("TAKEN.append(int(sample))", "return batch(int(sample), 0)")


def _steps(source: Source, cell: Cell, graph: Graph) -> list[str]:
    if cell.checkpointing is Checkpointing.NONE:
        return graph_source.forward(graph)
    source.needs("from torch.utils.checkpoint import checkpoint")
    reentrant = cell.checkpointing is Checkpointing.REENTRANT
    return graph_source.forward(graph, f"checkpoint({{layer}}, {{a}}, use_reentrant={reentrant})")


def _write_graph(source: Source, cell: Cell, graph: Graph) -> None:
    loss = " + ".join(f"mse_loss({value}.float(), y)" for value in graph_source.predictions(graph))
    with source.definition("class Model(nn.Module)"):
        with source.block("def __init__(self)"):
            source.write("super().__init__()", "torch.manual_seed(0)", *graph_source.layers(graph))
        with source.definition("def forward(self, x, ids, y)"):
            source.write(
                *_steps(source, cell, graph), "return " + ", ".join([loss, *graph_source.unused_outputs(graph)])
            )


def _write_chain(source: Source, cell: Cell, graph: Graph) -> None:
    with source.definition("class Block(nn.Module)"):
        with source.block("def __init__(self)"):
            source.write("super().__init__()", *graph_source.layers(graph))
        with source.definition("def forward(self, x, ids)"):
            source.write(*_steps(source, cell, graph), f"return {graph_source.result_of_a_block(graph)}")
    with source.definition("class Model(nn.Module)"):
        with source.block("def __init__(self)"):
            source.write("super().__init__()", "torch.manual_seed(0)")
            source.write(f"self.blocks = nn.ModuleList(Block() for _ in range({BLOCKS}))")
            if frozen := graph_source.frozen_blocks(cell):
                source.write(f"self.blocks[:{len(frozen)}].requires_grad_(False)")
            if tied := graph_source.tied_block(cell):
                source.write(f"self.blocks[{tied}].layer1.weight = self.blocks[0].layer1.weight")
        with source.definition("def forward(self, x, ids, y)"):
            source.write("return mse_loss(Stage(*self.blocks)(x, ids).float(), y)")


def _write_by_recipe(source: Source, cell: Cell) -> None:
    recipe = recipe_of(cell)
    reentrant = cell.checkpointing is Checkpointing.REENTRANT
    with source.definition("class Model(nn.Module)"):
        with source.block("def __init__(self)"):
            source.write("super().__init__()", "torch.manual_seed(0)")
            if cell.workload == "bert":
                _write_bert(source, cell, reentrant)
            else:
                first = "nn.Embedding(32, 8, sparse=True)" if recipe.sparse else "nn.Linear(8, 8)"
                source.write(f"self.input, self.block, self.output = {first}, nn.Linear(8, 8), nn.Linear(8, 8)")
                source.write(*recipe.layers)
        with source.definition(f"def forward(self, {recipe.takes}{', part' * (recipe.backwards > 1)})"):
            if cell.workload == "bert":
                source.write("return self.bert(x, labels=y).loss")
            else:
                source.needs("from torch.nn.functional import mse_loss")
                source.write(f"h = {_features(source, cell, reentrant)}", *recipe.loss)


def _features(source: Source, cell: Cell, reentrant: bool) -> str:
    features = "self.input(x)"
    for _ in range(recipe_of(cell).block_runs):
        if cell.checkpointing is Checkpointing.NONE:
            features = f"self.block({features}).tanh()"
        else:
            source.needs("from torch.utils.checkpoint import checkpoint")
            features = f"checkpoint(self.block, {features}, use_reentrant={reentrant}).tanh()"
    return features


def _write_bert(source: Source, cell: Cell, reentrant: bool) -> None:
    source.needs("from transformers import BertConfig, BertForSequenceClassification")
    source.write(
        "sizes = dict(vocab_size=64, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)",
        "no_dropout = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)",
        "config = BertConfig(**sizes, **no_dropout, initializer_range=0.2)",
        "self.bert = BertForSequenceClassification(config)",
    )
    if cell.checkpointing is not Checkpointing.NONE:
        source.write(f'self.bert.gradient_checkpointing_enable({{"use_reentrant": {reentrant}}})')
