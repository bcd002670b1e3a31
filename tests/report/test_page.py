"""What the HTML reports show."""

import shlex

import documents
import pytest
from browsing import LAPTOP, PHONE, close_cell, commands, copied, open_cell, signs
from documents import MARKUP

from repro.core.cell import Cell
from repro.matrix.suites import load_suite
from repro.report import html


def test_the_headline_says_what_fails_and_what_cures_it_even_without_javascript(browser, core):
    page = browser.new_page(java_script_enabled=False)
    page.goto(core.as_uri())
    assert page.inner_text("h1") == "72 of 324 cells fail on this stack: 72 crash. Fixes cure all 72."
    assert "ddp-repro fix static-graph-accumulation -- python train.py" in page.inner_text(".card")
    assert page.locator("button:visible, select:visible").count() == 0
    page.close()


def test_the_worst_error_says_what_it_covers(show):
    document = documents.saved()
    document["results"][0]["cell"].update(precision="bf16-mixed", buckets="many")
    document["results"][0]["measures"] = [{"comparison": "large_batch", "step": 1, "error": 0.027, "bound": 0.03}]
    page = show(document)
    assert page.locator("#closeness dt").last.inner_text() == "2.7e-02"
    assert page.locator("#closeness dd").all_inner_texts() == [
        "against the same micro-batches on one device, in 7 cells (bound 1e-05)",
        "against one large batch, in 3 cells (bound 2e-05)",
        "against one large batch, in 5 cells with precision=bf16-mixed (looser bound 0.03)",
    ]


def test_the_filters_narrow_the_grid_and_the_count_gives_the_verdicts(show):
    page = show(documents.saved())
    assert signs(page) == "✓" * 6 + "✕" * 2
    page.select_option("[name=static_graph]", "true")
    assert page.inner_text("#shown") == "4 of 8 cells: 2 crash, 2 match"
    page.select_option("[name=view]", "after")
    assert (signs(page), page.inner_text("#shown")) == ("✓" * 4, "4 of 8 cells, after the fixes: 4 match")
    page.select_option("[name=verdict]", "hang")
    assert (signs(page), page.inner_text("#shown")) == ("", "No cell passes these filters.")
    page.click("#clear")
    assert len(signs(page)) == 8
    page.click(".card a[href^='#bug']")
    assert signs(page) == "✕✕"


def test_back_reload_and_a_link_keep_the_filters_and_the_open_cell(show):
    page = show(documents.saved())
    page.select_option("[name=static_graph]", "true")
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("[name=static_graph]"), signs(page)) == ("true", "✓✓✕✕")
    name = open_cell(page, "crash").locator("h2").inner_text()
    link = page.url
    page.go_back()
    page.wait_for_selector("dialog", state="hidden")
    page.go_back()
    assert (page.input_value("[name=static_graph]"), len(signs(page))) == ("", 8)
    page.goto(link)
    page.reload()
    assert (page.inner_text("dialog[open] h2"), signs(page)) == (name, "✓✓✕✕")


def test_a_link_made_for_another_run_says_what_it_ignored(show):
    page = show(documents.saved(), fragment="#static_graph=maybe&cell=gone")
    assert "static_graph=maybe and cell=gone" in page.inner_text("#ignored")
    assert (page.input_value("[name=static_graph]"), len(signs(page))) == ("", 8)


def test_a_failing_cell_shows_its_cure_with_commands_to_copy(show, core, cli):
    page = show(core)
    panel = open_cell(page, "crash")
    assert "or turn static_graph off" in panel.inner_text()
    assert panel.locator("a").last.get_attribute("href") == "https://github.com/pytorch/pytorch/issues/143580"
    entry, patch, fix, rerun, export = commands(panel)
    assert fix == "ddp-repro fix static-graph-accumulation -- python train.py"
    for command, printed in (entry, "versions"), (patch, "def apply("), (export, "static_graph"):
        assert printed in cli(*shlex.split(command)[1:])[1]
    (cell,) = load_suite().cells(rerun.partition("--only ")[2].split())
    assert cell.id == panel.locator("h2").inner_text()
    assert copied(page, panel.locator(".command .copy").nth(2)) == fix
    neighbours = ["static_graph=false", "accumulate_grad_batches=1", "optimization=manual"]
    assert panel.locator(".neighbours button").all_inner_texts() == neighbours
    panel.locator(".neighbours button").first.click()
    page.wait_for_selector(f"dialog h2:text-is('{cell.changed({'static_graph': False}).id}')")


def test_a_bugs_command_holds_each_fix_that_any_of_its_cells_needed(show, cli, tmp_path):
    document = documents.saved()
    first, second = [result["fixed"] for result in document["results"] if result["fixed"]]
    first["fixes"] += ["join-zero-stale-shard", "join-comm-hook"]
    second["fixes"] += ["join-zero-stale-shard"]
    page = show(document)
    card, hidden = page.locator(".card").first, page.locator(".card").last
    command = "ddp-repro fix static-graph-accumulation join-comm-hook join-zero-stale-shard -- python train.py"
    assert commands(card) == [command]
    assert "with join-zero-stale-shard as well, some also needing join-comm-hook" in card.inner_text()
    printed = cli("report", tmp_path / "results.json")[1].replace("\\\n", "")
    assert ["use", "it", *command.split()] in map(str.split, printed.splitlines())
    hidden.get_by_text("1 cell (another bug shows first)").click()
    page.get_by_text("1 of 8 cells: 1 crash").wait_for()


def test_a_cell_of_a_selection_runs_again_by_the_axes_of_its_suite_alone(show):
    suite = load_suite(None, "join")
    document = documents.of_cells(suite.cells(["world_size=3", "optimizer=zero"]))
    document.update(suite="join", arguments=["--suite", "join", "--only", "world_size=3", "optimizer=zero"])
    panel = open_cell(show(document), "match")
    only = commands(panel)[0].partition("--only ")[2].split()
    assert [cell.id for cell in suite.cells(only)] == [panel.locator("h2").inner_text()]
    assert len(only) == 8


def test_every_state_has_its_sign_and_its_explanation(show):
    page = show(documents.every_state())
    assert sorted(page.locator("#grid button").all_inner_texts()) == sorted([*"✓✓✕✕≠?·", "H!"])
    assert page.inner_text("h1").startswith("4 of 7 cells fail on this stack: 2 crash, 1 mismatch, 1 hang.")
    for kind, phrases in {
        "mismatch": ["head.weight", "There is no patch", "world size exactly once", "exceeded"],
        "hang": ["expected match, got hang", "No bug of the catalogue explains this", "train.py:7"],
        "inconclusive": ["the gradient scaler skipped every step"],
        "unsupported": ["accelerate has no fp16 on CPU"],
    }.items():
        text = open_cell(page, kind).inner_text()
        assert [phrase for phrase in phrases if phrase not in text] == []
        assert ("ddp-repro fix" in text, "ddp-repro export" in text) == (False, kind != "unsupported")
        close_cell(page)
    page.click("text=Show these cells")
    assert signs(page) == "H!"
    page.click(".surprises a")
    assert "expected match, got hang" in page.inner_text("dialog[open]")


def test_a_users_text_stays_text(show):
    document = documents.saved()
    crashed = document["results"][-1]
    crashed["failures"][0].update(traceback=MARKUP, message=MARKUP)
    crashed.update(as_expected=False, surprise=MARKUP, bug=MARKUP, evidence={MARKUP: MARKUP})
    crashed["cell"]["workload"] = workload = "'\"></script><i>a&b #c:name"
    page = show(document)
    page.select_option("[name=workload]", workload)
    page.reload()
    panel = open_cell(page, "crash")
    assert panel.locator("details pre").first.inner_text() == MARKUP
    assert f"workload={workload}" in shlex.split(commands(panel)[-1])
    assert (page.locator("img, b, i").count(), page.title()) == (0, "ddp-repro: suite saved")


def test_each_series_has_its_own_plot_and_the_collectives_are_explained(show):
    document = documents.saved()
    document["results"][-1]["fixed"]["evidence"] = {"collectives": [[2, 1], [0, None]]}
    panel = open_cell(show(document), "crash")
    plots = panel.locator("figure").all()
    assert [(plot.locator("polyline").count(), plot.locator("circle").count()) for plot in plots] == [(1, 4)] * 5
    panel.locator(".evidence summary").last.click()
    assert "How many collectives, such as an all-reduce, each backward began" in panel.inner_text()
    assert panel.locator(".evidence li").all_inner_texts() == [
        "optimizer step 1: 2 in backward 1, 1 in backward 2",
        "optimizer step 2: 0 in backward 1, not counted in backward 2",
    ]


def test_the_grid_is_one_tab_stop_and_the_arrow_keys_move_in_it(show, core):
    page = show(core)

    def after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.evaluate("document.activeElement.title").partition(":")[0]

    page.focus("[name=view]")
    assert after("Tab", "ArrowUp", "ArrowLeft") == Cell().id
    assert after("ArrowRight", "ArrowDown") == Cell(optimization="manual", precision="bf16-mixed").id
    last = Cell(static_graph=True, accumulate_grad_batches=3, optimization="manual_no_sync", precision="bf16-mixed")
    assert after("End") == last.id
    page.keyboard.press("Enter")
    assert page.inner_text("dialog[open] h2") == last.id
    close_cell(page)
    assert after() == last.id
    assert (after("Shift+Tab"), after("Tab")) == ("", last.id)


# What is on top where the last cell's row and column meet the edges of the visible grid.
LABELS_IN_SIGHT = """cell => {
  const seen = (element) => {
    const box = element.getBoundingClientRect();
    return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
  };
  const headings = [...document.querySelectorAll("thead tr:not(.down) th:last-child span")];
  return [cell, cell.closest("tr").cells[0], ...headings].map(seen);
}"""


@pytest.mark.parametrize(("size", "least"), [({"width": 1366, "height": 500}, 32), (PHONE, 44)])
def test_labels_stay_in_sight_and_cells_are_large_enough_to_hit(show, core, size, least):
    page = show(core, size)
    cell = page.locator("#grid button").last
    cell.evaluate("cell => cell.scrollIntoView({block: 'end', inline: 'end'})")
    assert cell.evaluate(LABELS_IN_SIGHT) == [True] * 5
    assert min(cell.bounding_box()["width"], cell.bounding_box()["height"]) >= least
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
    assert open_cell(page, "crash").locator("#panel").evaluate("panel => panel.scrollWidth <= panel.clientWidth")


@pytest.mark.parametrize("suite", ["join", "sharded", "workloads"])
def test_a_suite_with_many_axes_and_exclusions_fits_a_laptop_with_few_gaps(show, suite):
    cells = load_suite(None, suite).cells()
    page = show(documents.of_cells(cells))
    assert len(signs(page)) == len(cells) >= page.locator("#grid tbody td").count() / 2
    assert page.locator("#grid tbody tr").count() <= 32
    assert page.locator("#grid").bounding_box()["width"] <= LAPTOP["width"] - 32


def test_the_page_is_light_and_its_last_cell_still_opens(show, core, tmp_path):
    document = documents.core(times=10)
    (tmp_path / "large.html").write_text(html.page(document), encoding="utf-8")
    assert core.stat().st_size < 500_000
    assert (tmp_path / "large.html").stat().st_size < 3_000_000
    last = Cell(**document["results"][-1]["cell"]).id
    page = show(tmp_path / "large.html", fragment=f"#world_size=11&cell={last}")
    assert (page.inner_text("dialog[open] h2"), page.inner_text("#shown")[:17]) == (last, "324 of 3240 cells")


def test_a_hunt_shows_its_families_with_the_unexplained_first(show, cli, tmp_path):
    page = show(documents.hunted(), PHONE)
    assert page.inner_text("h1") == "2 families of failures. The catalogue does not explain 1."
    assert page.locator("h2").all_inner_texts() == ["Not in the catalogue", "Did not come every time", "Known bugs"]
    export = "ddp-repro export --only static_graph=true framework=torch uneven_inputs=join"
    assert commands(page.locator("#unexplained")) == [export]
    assert MARKUP in page.inner_text("#unexplained")
    assert "in 1 of 3 runs" in page.inner_text("#flaky")
    assert commands(page.locator("#known"))[0] == "ddp-repro fix static-graph-accumulation -- python train.py"
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    assert "NOT IN THE CATALOGUE: crash in 2 cells" in cli("report", tmp_path / "results.json")[1]


@pytest.mark.parametrize(("tried", "said"), [(9, "No failure in 9 cells."), (0, "Nothing was proved: no cell ran.")])
def test_a_hunt_that_found_nothing_says_so(show, tried, said):
    assert show({**documents.hunted(), "families": [], "flaky": [], "tried": tried}).inner_text("h1") == said


def test_a_check_says_when_its_plots_do_not_show_the_finding(show):
    assert "do not show what was found" in show(documents.checked()).inner_text("#beyond-the-plots")
    wrong = {"comparison": "replay", "step": 2, "error": 0.5, "bound": 1e-5}
    assert show(documents.checked(measures=[wrong])).locator("#beyond-the-plots").count() == 0


def test_a_check_of_the_first_release_shows_its_finding_once_and_as_text(show):
    page = show(documents.checked(verified_fix="unused-parameters"), PHONE)
    summary = "ranks hold different gradients"
    assert page.locator("dd").all_inner_texts() == [summary, "2", MARKUP, "train.py:42", "call the wrapper"]
    assert page.inner_text("main").count(summary) == 1
    assert commands(page)[-1] == "ddp-repro fix unused-parameters -- python 'my train.py'"
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_a_check_says_what_was_verified_and_what_was_not_above_the_plot(show):
    verified = [{"what": "the ranks agree", "error": 0.0, "bound": 1e-6}]
    warning = {"bug": "samples-left-out", "summary": "two samples are never seen"}
    fields = {"verified": verified, "findings": [], "warnings": [warning], "allowed": ["samples-left-out"]}
    page = show(documents.checked(verdict="match", reason="4 steps agree", **fields))
    assert page.locator("li").all_inner_texts() == ["the ranks agree (worst error 0, bound 1e-06)", "buffers"]
    assert page.inner_text(".card h2") == "warning: samples-left-out (allowed)"
    assert page.inner_text("main").count("4 steps agree") == 1
    for part in "#verified", "#not-checked":
        assert page.locator(part).bounding_box()["y"] < page.locator(".plots").bounding_box()["y"]
