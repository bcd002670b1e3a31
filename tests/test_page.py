"""The HTML report, in headless Chromium."""

import json
import shutil
from pathlib import Path

import pytest

SAVED = Path(__file__).with_name("data") / "results-format-1.json"
MARKUP = "</template></script></pre><img src=x onerror=\"document.title='ran'\"><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def show(browser, cli, tmp_path):
    page, requests, errors = browser.new_page(), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))

    def open_page(document):
        (tmp_path / "results.json").write_text(json.dumps(document))
        assert cli("report", tmp_path / "results.json", "--html", tmp_path / "page.html")[0] == 0
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert (requests, errors) == ([(tmp_path / "page.html").as_uri()], [])


def signs(page, grid):
    return "".join(sorted(page.locator(f"#{grid} button:visible").all_inner_texts()))


def test_the_grids_show_before_and_after_by_sign_and_the_filters_narrow_them(show):
    page = show(json.loads(SAVED.read_text()))
    assert "gloo on cpu" in page.inner_text("main")
    assert (signs(page, "before"), signs(page, "after")) == ("✓" * 6 + "✕" * 2, "✓" * 8)
    page.select_option("select[name=static_graph]", "true")
    page.select_option("select[name=accumulate_grad_batches]", "2")
    assert (signs(page, "before"), signs(page, "after")) == ("✕✕", "✓✓")
    assert page.inner_text("#shown") == "2 of 8 cells"


def test_a_cell_opens_to_each_ranks_traceback_as_text_and_a_plot(show):
    document = json.loads(SAVED.read_text())
    crashed = document["results"][-1]
    crashed["failures"][0].update(traceback=MARKUP, message=MARKUP)
    crashed["cell"]["workload"] = "'\"><i>name"
    page = show(document)
    page.locator("#before button.crash").last.click()
    dialog = page.locator("dialog")
    assert sorted(text[:6] for text in dialog.locator("summary").all_inner_texts()) == ["rank 0", "rank 1"]
    assert dialog.locator("pre").first.inner_text() == MARKUP
    assert dialog.locator("svg g.replay text").count() == 4
    assert (page.locator("img, b, i").count(), page.title()) == (0, "ddp-repro: suite saved")


def test_a_narrow_page_does_not_scroll_sideways(show):
    page = show(json.loads(SAVED.read_text()))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_check_shows_its_findings_as_text(show):
    finding = {"bug": "x", "step": 2, "parameters": [MARKUP], "location": "train.py:42", "advice": "call the wrapper"}
    page = show({"format": 1, "verdict": "mismatch", "findings": [finding], "not_checked": ["buffers"]})
    assert page.locator("dd").all_inner_texts() == ["2", MARKUP, "train.py:42", "call the wrapper"]
    assert page.locator("li").all_inner_texts() == ["buffers"]
