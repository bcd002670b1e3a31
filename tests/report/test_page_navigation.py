"""Moving about the page of a matrix, and taking things from it: links, Back, the focus and the clipboard."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import documents
import pytest
from browsing import PHONE, close_cell, copied, open_cell, signs

IN_SIGHT = """element => {
  const box = element.getBoundingClientRect();
  return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
}"""


def result_in_sight(page):
    return [page.locator(part).first.evaluate(IN_SIGHT) for part in ("#shown", "#grid button")] == [True, True]


def test_a_link_with_a_filter_opens_at_its_result_and_a_plain_one_at_the_top(phone, core):
    phone.goto(f"{core.as_uri()}#precision=32-true")
    assert result_in_sight(phone)
    phone.evaluate("scrollTo(0, 0)")
    phone.goto(f"{core.as_uri()}#verdict=crash")  # as when it is pasted over an open page, which does not load again
    phone.get_by_text("72 of 324 cells: 72 crash").wait_for()
    assert result_in_sight(phone)
    phone.goto("about:blank")
    phone.goto(core.as_uri())
    assert (phone.locator("h1").evaluate(IN_SIGHT), result_in_sight(phone)) == (True, False)


def test_a_cells_copied_link_opens_that_cell_among_the_same_filters(show):
    page = show(documents.saved())
    page.select_option("[name=static_graph]", "true")
    panel = open_cell(page, "crash")
    name, link = panel.locator("h2").inner_text(), copied(page, panel.get_by_role("button", name="Copy link"))
    page.goto("about:blank")
    page.goto(link)
    assert (page.inner_text("dialog[open] h2"), signs(page)) == (name, "✓✓✕✕")


def test_back_undoes_the_last_filter_and_reopens_no_cell_that_was_closed(show):
    page = show(documents.saved())
    page.select_option("[name=precision]", "32-true")
    open_cell(page, "match")
    close_cell(page)
    open_cell(page, "crash").locator(".neighbours button").first.click()
    page.wait_for_selector("dialog h2 + p > .match:first-child")
    page.get_by_role("button", name="Close").click()
    page.wait_for_url(lambda url: url.endswith("#precision=32-true"))
    page.go_back()
    assert ("#" in page.url, len(signs(page)), page.locator("dialog[open]").count()) == (False, 8, 0)


def test_closing_a_cell_that_a_link_opened_stays_on_the_page_and_back_leaves_it(show):
    document = documents.saved()
    page = show(document, fragment=f"#cell={document['results'][0]['id']}")
    page.wait_for_selector("dialog[open]")
    close_cell(page)
    assert len(signs(page)) == 8
    page.go_back()
    assert page.url == "about:blank"


@pytest.mark.parametrize(
    ("link", "verdict"), [(".card a[href^='#bug']", "crash"), ("text=Show these cells", "hang"), ("#clear", "match")]
)
def test_a_link_to_cells_takes_the_focus_to_them(show, link, verdict):
    page = show(documents.every_state(), PHONE)
    page.select_option("[name=verdict]", "unsupported")
    page.locator(link).first.press("Enter")
    assert page.locator("#grid button:focus").count() == 1
    assert page.locator("#grid button:focus").evaluate(IN_SIGHT)
    page.keyboard.press("Enter")
    assert page.inner_text("dialog[open] .badge").endswith(f" {verdict}")


def a_selection_of_ones_own_suite():
    document = documents.saved()
    return {**document, "arguments": [*document["arguments"], "--only", "precision=32,bf16"]}


def all_of_core():
    return {**documents.core(), "suite": "core", "arguments": []}


@pytest.mark.parametrize(
    "results", [a_selection_of_ones_own_suite, pytest.param(all_of_core, marks=pytest.mark.suites)]
)
def test_the_copied_command_runs_that_cell_again_and_no_other(show, tmp_path, results):
    page = show(results())
    panel = open_cell(page, "crash")
    command = copied(page, panel.locator(".command", has_text="Run this cell again").locator("button"))
    shutil.copy(documents.SAVED.with_name("matrix-format-1.yaml"), tmp_path)
    environ = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        f"{command} --json again.json", shell=True, cwd=tmp_path, env=environ, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (again,) = json.loads((tmp_path / "again.json").read_text())["results"]
    assert again["id"] == panel.locator("h2").inner_text()
    assert (again["verdict"], again["bug"], again["fixed"]["verdict"]) == (
        "crash",
        "static-graph-accumulation",
        "match",
    )
