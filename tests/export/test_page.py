"""`--format html`, in Chromium with the network off."""

import pytest
import torch

from splatlab.splats.gaussians import Gaussians
from tests.export.commands import export
from tests.viewer.scenes import FAR, TILTED, is_upright_and_framed, save_ply
from tests.viewer.scenes import snowman as snowman_splats
from tests.viewer.visitors import browser_page, canvas, need_chromium
from tests.waiting import until


def test_a_phone_shows_it_offline_upright_and_with_view_dependent_colour(viewer_package, tmp_path):
    need_chromium()
    gaussians = snowman_splats(TILTED)
    x, y, z = TILTED[:, 2]
    gaussians.sh_rest[:200, :3, 0] = 7 * torch.tensor([y, -z, x])  # magenta, seen from above
    gaussians.sh_dc[:200, 0, 0] -= 6
    name = "<img src=x onerror=alert(1)>"
    assert (
        export(save_ply(tmp_path / f"{name}.ply", gaussians, FAR), tmp_path, "--format=html") == 0
    )

    def magenta_share():
        red, green, blue = canvas(page)[..., :3].transpose(2, 0, 1)
        return ((red > 200) & (green < 80) & (blue > 200)).mean()

    phone = {"size": (270, 480), "is_mobile": True, "has_touch": True}
    with browser_page((tmp_path / "splats.html").as_uri(), offline=True, **phone) as page:
        until(lambda: is_upright_and_framed(canvas(page)), "the splats")
        assert page.title() == name and page.locator("#notice, [onerror]").count() == 0
        assert magenta_share() == 0
        touch = page.context.new_cdp_session(page)
        for kind, top in (("touchStart", 100), ("touchMove", 110), ("touchMove", 400)):
            points = [{"x": 135, "y": top}]
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        until(lambda: magenta_share() > 0.02, "the ground from above")


@pytest.mark.slow
def test_a_million_splats(viewer_package, tmp_path):
    need_chromium()
    many = Gaussians(*(values.repeat_interleave(3572, 0) for values in snowman_splats(TILTED)))
    generator = torch.Generator().manual_seed(0)
    many.means.add_(0.03 * torch.randn(many.means.shape, generator=generator))
    many.sh_rest.normal_(0, 0.01, generator=generator)
    many.log_scales.sub_(3)
    assert export(save_ply(tmp_path / "a.ply", many), tmp_path, "--format=html") == 0
    with browser_page((tmp_path / "splats.html").as_uri(), (683, 384), offline=True) as page:
        page.set_default_timeout(300_000)
        page.locator("#notice").wait_for(state="detached")
        until(lambda: is_upright_and_framed(canvas(page)), "the splats")
