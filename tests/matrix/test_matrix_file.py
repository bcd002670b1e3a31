"""matrix.yaml as people type it."""
# ruff: noqa: E501

import pytest

from repro.core.cell import Cell
from repro.matrix.shards import shard
from repro.matrix.suites import load_suite

CLEAN = """\
suites:
  mine:
    static_graph: [false, true]
    accumulate_grad_batches: [2]
    checkpointing: [none, non_reentrant]
    precision: [32-true, bf16-mixed, 16-mixed]
    exclude:
      - {static_graph: true, precision: 16-mixed}
"""


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "matrix.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "matrix.yaml"

    return write


def test_core_is_the_default_and_has_324_cells_with_distinct_ids():
    assert len({cell.id for cell in load_suite().cells()}) == 324


def test_an_id_names_static_graph_only_when_it_is_on():
    cells = [cell for name in ("core", "workloads", "frameworks") for cell in load_suite(name=name).cells()]
    assert all(("static_graph" in cell.id) == cell.static_graph for cell in cells)


def test_a_suite_is_a_product_less_its_exclusions_and_other_axes_take_their_default(file):
    cells = load_suite(file(CLEAN)).cells()
    assert len(cells) == 10
    assert cells[0] == Cell(accumulate_grad_batches=2)


TYPED = {
    "byte_order_mark": CLEAN.encode("utf-8-sig"),
    "utf16": CLEAN.encode("utf-16"),
    "windows_comment": ("# caf\xe9\n" + CLEAN).encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no_break_spaces": CLEAN.replace("  ", "\xa0\xa0"),
    "one_no_break_space": CLEAN.replace(": [", ":\xa0[", 1),
    "windows_no_break_spaces": CLEAN.replace("  ", "\xa0\xa0").encode("cp1252"),
    "zero_width_space": CLEAN.replace("true]", "true\u200b]") + "\x1a",
    "japanese_comment": ("# 設定、テスト。\n" + CLEAN).encode("shift_jis"),
    "quoted_merge": CLEAN.replace("accumulate_grad_batches: [2]", '"<<": {accumulate_grad_batches: 2}'),
    "first_of_two_merges": CLEAN.replace(
        "accumulate_grad_batches: [2]", "<<: {accumulate_grad_batches: 2}\n    <<: {accumulate_grad_batches: 4}"
    ),
    "scalar": CLEAN.replace("[2]", "2"),
    "no_brackets": CLEAN.replace("[false, true]", "false, true"),
    "quoted": CLEAN.replace("[2]", "['2']").replace("[false, true]", '["false", "true"]'),
    "yes_and_off": CLEAN.replace("false", "off").replace("true]", "yes]").replace("none", "no"),
    "upper_case": CLEAN.upper(),
    "short_precisions": CLEAN.replace("32-true", "32").replace("-mixed", ""),
    "hyphens": CLEAN.replace("_", "-"),
    "repeated_value": CLEAN.replace("[2]", "[2, 2.0]"),
    "one_rule": CLEAN.replace("exclude:\n      - ", "exclude: "),
    "merge": "x-base: &base {accumulate_grad_batches: 2}\n"
    + CLEAN.replace("accumulate_grad_batches: [2]", "<<: *base"),
}


@pytest.mark.parametrize("name", TYPED)
def test_other_spellings_give_the_same_cells(file, name):
    clean = load_suite(file(CLEAN), "mine").cells()
    assert load_suite(file(TYPED[name]), "mine").cells() == clean


BOMB = "x-0: &a0 [1, 1, 1, 1, 1, 1, 1, 1, 1]\n" + "".join(
    f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
NUMBERS = str(list(range(1, 101)))
BROKEN = {
    "axis": (CLEAN.replace("    static_graph", "    static_grpah"), ":3: unknown axis 'static_grpah'. Did you mean 'static_graph'? Allowed: static_graph, "),
    "value": (CLEAN.replace("non_reentrant", "reentrnt"), ":5: unknown checkpointing value 'reentrnt'. Did you mean 'reentrant'? Allowed: none, "),
    "true_half": (CLEAN.replace("bf16-mixed", "bf16-true"), ":6: unknown precision value 'bf16-true'"),
    "in_a_rule": (CLEAN.replace("precision: 16", "precison: 16"), ":8: unknown axis 'precison'"),
    "top_level": (CLEAN.replace("suites", "suits"), ":1: unknown key 'suits'. Did you mean 'suites'?"),
    "zero": (CLEAN.replace("[2]", "[0]"), ":4: accumulate_grad_batches is '0'. Allowed: a whole number from 1"),
    "fraction": (CLEAN.replace("[2]", "2.5"), ":4: accumulate_grad_batches is '2.5'"),
    "no_values": (CLEAN.replace("[2]", "[]"), ":4: accumulate_grad_batches has no values"),
    "nested": (CLEAN.replace("[2]", "[[2]]"), ":4: accumulate_grad_batches takes a value or a flat list"),
    "duplicate": (CLEAN + "    Static_Graph: true\n", ":9: duplicate key 'Static_Graph', first on line 3"),
    "duplicate_suite": (CLEAN + "  mine: {}\n", ":9: duplicate key 'mine', first on line 2"),
    "syntax": (CLEAN.replace("[2]", "[2"), ":5: not valid YAML"),
    "tab": (CLEAN.replace("    precision", "\tprecision"), ":6: not valid YAML"),
    "markdown_fence": (f"```yaml\n{CLEAN}```\n", "Remove the backticks"),
    "binary": (b"PK\x03\x04", ":1: not valid YAML"),
    "empty": ("", ":1: no suites"),
    "list": ("- core\n", ":1: the file must be a mapping"),
    "all_excluded": (CLEAN + "      - {accumulate_grad_batches: 2}\n", "has no cells"),
    "too_large": (CLEAN + "#" * 300_000, "larger than the limit of 256 KiB"),
    "alias_bomb": (BOMB + CLEAN, "aliases expand beyond the limit"),
    "alias_loop": ("suites: &a {mine: *a}\n", ":1: the alias *a contains itself"),
    "too_deep": ("suites: " + "[" * 100_000, "nested deeper than the limit"),
    "too_many_cells": (CLEAN.replace("[2]", f"{NUMBERS}\n    world_size: {NUMBERS}"), "120000 cells, above the limit"),
}  # fmt: skip


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_exits_2_and_says_where_and_why(cli, file, name):
    content, message = BROKEN[name]
    status, output, errors = cli("matrix", "--matrix", file(content))
    assert (status, output) == (2, "")
    assert message in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--suite worklods", "unknown suite 'worklods'. Did you mean 'workloads'?"),
        ("--only precison=32", "Did you mean 'precision'?"),
        ("--only precision=bf61", "Allowed: 32-true, bf16-mixed, 16-mixed"),
        ("--only static_graph", "Write static_graph=VALUE"),
        ("--only world_size=4", "selects no cells of suite 'core', which has world_size=2"),
        ("--matrix nowhere.yaml", "cannot read nowhere.yaml"),
        ("--shard 3/2", "Write I/N with I from 1 to N"),
        ("--shard 1/999", "would leave a shard with no cells"),
    ],
)
def test_a_bad_selection_exits_2(cli, arguments, message):
    status, _, errors = cli("matrix", *arguments.split())
    assert status == 2
    assert message in errors


def test_only_widens_within_an_axis_and_narrows_across_axes():
    assert len(load_suite().cells(["precision=32", "precision=BF16", "static_graph=yes"])) == 108


def test_shards_cover_every_cell_once():
    cells = load_suite().cells()
    parts = [cell for index in range(1, 6) for cell in shard(cells, f"{index}/5")[0]]
    assert sorted(parts, key=cells.index) == cells
