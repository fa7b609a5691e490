"""report.html in a real browser."""

import shutil

import pytest

from tests.report.folders import reported, write_sweep

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)</script>'
RIGHTMOST_CELL = (
    "Math.max(...[...document.querySelectorAll('td')].map(td => td.getBoundingClientRect().right))"
)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def test_the_page_is_whole_inert_and_fits_wide_and_narrow(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium")
    jobs = [
        ({"x": "long" * 40}, {"grid": 2, "device": MARKUP}),
        ({"x": MARKUP}, {"grid": 2}),
        ({"x": "c"}, {"status": "failed", "reason": MARKUP}),
    ]
    reported(sweep := write_sweep(tmp_path / "<b>sweep", jobs))
    alone = (sweep / "report.html").rename(tmp_path / "alone.html")

    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page, requests, messages = browser.new_page(offline=True), [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(alone.as_uri())
        assert requests == [alone.as_uri()] and not messages
        assert page.locator("script, b, [onerror]").count() == 0
        assert page.inner_text("h1") == "<b>sweep"
        assert page.locator("tbody th").all_inner_texts()[1] == f"x={MARKUP}"
        assert page.inner_text(".trouble") == f"1 failed: {MARKUP}"
        assert MARKUP in page.inner_text(".warning")
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
        assert len(widths) == 4 and all(widths)  # time, loss and two seams
        for width in (1366, 360):
            page.set_viewport_size({"width": width, "height": 768})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(RIGHTMOST_CELL) <= width
        browser.close()
