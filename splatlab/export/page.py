"""`--format html`: one page that holds the SuperSplat viewer and the splats as SOG."""

import base64
from pathlib import Path

import jinja2
import numpy as np

from splatlab import __version__
from splatlab.export.web_viewer import WebViewer
from splatlab.files import write_file
from splatlab.geometry.bearings import OVERVIEW_SLOPE
from splatlab.ops.photometric import Color
from splatlab.splats.formats.placement import load_placement

_VIEWER_AXES = np.array([-1, -1, 1])  # it turns a SOG half round z


def write_page(
    path: Path,
    viewer: WebViewer,
    sog: Path,  # with −y up
    view: np.ndarray,  # [2, 3]: the first eye and what it looks at, in the same coordinates
    title: str,
    background: Color,
) -> None:
    offset, scale = load_placement(sog)
    position, target = ((view - offset) / scale * _VIEWER_AXES).tolist()
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True)
    page = environment.get_template("page.html.j2").render(
        version=__version__,
        viewer=viewer,
        splats=base64.b64encode(sog.read_bytes()).decode(),
        position=position,
        target=target,
        slope=OVERVIEW_SLOPE,
        title=title,
        background=background,
    )
    write_file(path, page.encode(errors="replace"))
