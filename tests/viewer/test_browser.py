"""`splatlab view` in a real browser."""

import numpy as np

from tests.viewer.scenes import MARKUP, is_upright_and_framed, places
from tests.viewer.visitors import browser_page, canvas, need_chromium, view
from tests.waiting import until

HELD_OUT = (245, 70, 185)  # as the page shows it


def matches(image, color):
    return np.abs(image[..., :3].astype(int) - color).max(2) < 50


def test_a_run_is_drawn_upright_with_its_cameras_and_photos(saved_run):
    need_chromium()

    def visit(url):
        with browser_page(url) as page:
            until(lambda: is_upright_and_framed(canvas(page)), "the splats")
            until(lambda: matches(canvas(page), HELD_OUT).sum() > 20, "a held-out camera")
            assert page.locator(".tabler-icon-share").count() == 0

            rows, columns = matches(canvas(page), HELD_OUT).nonzero()
            page.mouse.click(int(columns[0]), int(rows[0]))  # a corner of its outline
            page.get_by_text("held out, ").wait_for()
            page.get_by_label("Tile grid").check()
            page.locator(".mantine-TextInput-input:visible").fill("ONERROR")
            page.get_by_text(f"{MARKUP} held out").wait_for()
            assert page.locator("[onerror]").count() == 0
            page.get_by_text("held out, 48×32 in 2×2 tiles").wait_for()

            def shows_the_render_on_the_right():
                return places(np.array_split(canvas(page), 2, 1)[1])[:2, 0].min() > 0.4

            until(shows_the_render_on_the_right, "the comparison")
            page.get_by_label("Compare").uncheck()

            def shows_the_grid():
                """Its middle lines cross the photo's frame, a little off the principal point."""
                image = canvas(page)
                height, width = image.shape[:2]
                lines = (image[..., :2].min(2) > 130) & (image[..., 2] < 130)
                row, column = lines[height // 2 - 20 : height // 2], lines[:, width // 2 :][:, :20]
                return row.sum(1).max() > 0.7 * width and column.sum(0).max() > 0.5 * height

            until(shows_the_grid, "the tile grid")
            in_browser = places(canvas(page))

            def shows_the_same_view_in_full():
                """Only view-dependent colour makes the ground magenta."""
                image = canvas(page)
                shift = np.abs(places(image) - in_browser)[:2].max()
                return shift < 0.02 and matches(image, (255, 0, 255)).sum() > 1000

            assert not shows_the_same_view_in_full()
            page.get_by_label("Full render").check()
            until(shows_the_same_view_in_full, "the full render")

    view(visit, saved_run)
