"""The page of a matrix on a phone, on paper and in forced colours."""

import base64
import re
import zlib

import documents
import pytest
from browsing import LAPTOP, PHONE, open_cell


def test_a_phone_says_how_many_failures_lie_to_the_side(phone, core):
    phone.goto(core.as_uri())
    assert re.fullmatch(r"Scroll for 2\d\d more cells, 72 failing →", phone.inner_text("#out-of-sight:visible"))
    phone.locator("#scroll").evaluate("box => box.scrollLeft = box.scrollWidth")
    phone.get_by_text(re.compile(r"^← Scroll for 2\d\d more cells, 18 failing$")).wait_for()
    phone.set_viewport_size(LAPTOP)
    phone.wait_for_selector("#out-of-sight", state="hidden")


# At how many scroll positions a Copy button is drawn where Close is.
UNDER_CLOSE = """dialog => {
  const close = [...dialog.querySelectorAll("button")].find((button) => button.textContent === "Close");
  const scroller = [dialog, ...dialog.children].find((part) => part.scrollHeight > part.clientHeight);
  let covered = 0;
  for (let top = 0; top < scroller.scrollHeight; top += 20) {
    scroller.scrollTop = top;
    const box = close.getBoundingClientRect();
    const layers = document.elementsFromPoint(box.x + box.width / 2, box.y + box.height / 2);
    if (layers[0] !== close) throw new Error(`Close is out of reach at ${top}`);
    covered += layers.some((layer) => layer.matches(".copy"));
  }
  return covered;
}"""


@pytest.mark.parametrize("size", [PHONE, {"width": 1366, "height": 400}])
def test_close_stays_in_reach_and_covers_no_copy_button(show, size):
    page = show(documents.saved(), size)
    panel = open_cell(page, "crash")
    assert panel.evaluate(UNDER_CLOSE) == 0


def drawing(pdf):
    """The commands that draw the pages. Each is in a compressed stream."""
    streams = re.findall(rb"/FlateDecode.*?stream\n(.*?)\nendstream", pdf, re.DOTALL)
    return b"".join(map(zlib.decompress, streams))


def test_paper_keeps_the_colour_of_failures_and_the_corner_of_a_cure(show):
    page = show(documents.saved())
    page.locator(".legend").evaluate("legend => legend.remove()")  # it has the same colours
    pdf = page.pdf(print_background=False)  # as a browser prints by default
    red = b".702 .149 .1176 rg"  # --bad of page.css
    assert (red in drawing(pdf), b"/Shading" in pdf) == (True, True)


def test_paper_has_the_whole_of_a_grid_that_scrolls_on_the_screen(phone, core):
    phone.goto(core.as_uri())
    phone.emulate_media(media="print")
    box = phone.locator("#scroll")
    assert box.evaluate("box => getComputedStyle(box).overflow") == "visible"
    assert box.bounding_box()["height"] == phone.locator("#grid").bounding_box()["height"]


# The share of a picture's pixels that are far from the page's background.
INK = """async ([png, paper]) => {
  const bytes = Uint8Array.from(atob(png), (letter) => letter.charCodeAt(0));
  const picture = await createImageBitmap(new Blob([bytes]));
  const canvas = new OffscreenCanvas(picture.width, picture.height).getContext("2d");
  canvas.drawImage(picture, 0, 0);
  const greens = canvas.getImageData(0, 0, picture.width, picture.height).data.filter((_, place) => place % 4 === 1);
  return greens.filter((green) => Math.abs(green - paper) > 128).length / greens.length;
}"""


@pytest.mark.parametrize(("scheme", "paper"), [("light", 255), ("dark", 0)])
def test_in_forced_colours_a_failure_stands_out_and_its_cure_shows(show, tab, request, scheme, paper):
    request.addfinalizer(lambda: tab.emulate_media(forced_colors="null", color_scheme="null"))
    tab.emulate_media(forced_colors="active", color_scheme=scheme)
    document = documents.saved()
    document["results"][-1]["fixed"] = None
    page = show(document)

    def ink(kind):
        png = page.locator(f"#grid {kind}").first.screenshot()
        return page.evaluate(INK, [base64.b64encode(png).decode(), paper])

    match, cured, uncured = ink(".match"), ink(".cured"), ink(".crash:not(.cured)")
    assert match < 0.2 < 0.7 < cured < uncured - 0.02


def test_paper_has_the_whole_of_an_open_cell(show):
    page = show(documents.saved())
    open_cell(page, "crash")
    page.locator("#panel").evaluate("panel => panel.insertAdjacentHTML('beforeend', '<p>line</p>'.repeat(200))")
    pages = len(re.findall(rb"/Type /Page\b", page.pdf()))
    page.emulate_media(media="print")
    close_is_printed = page.get_by_text("Close", exact=True).is_visible()
    page.emulate_media(media="null")
    assert (pages > 5, close_is_printed) == (True, False)
