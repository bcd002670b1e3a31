"""What the tests of the HTML reports do on a page."""

LAPTOP, PHONE = {"width": 1366, "height": 768}, {"width": 390, "height": 844}


def signs(page):
    return "".join(sorted(page.locator("#grid button").all_inner_texts()))


def open_cell(page, kind):
    page.locator(f"#grid button.{kind}").last.click()
    page.wait_for_selector("dialog[open]")
    return page.locator("dialog")


def close_cell(page):
    page.keyboard.press("Escape")
    page.wait_for_url(lambda url: "cell=" not in url)


def commands(within):
    return within.locator(".command pre").all_inner_texts()


def copied(page, button):
    button.click()
    page.wait_for_selector("text=Copied")
    return page.evaluate("navigator.clipboard.readText()")
