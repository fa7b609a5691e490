"""A sweep's table and plots, as one more wandb run in its group."""

import io
import logging
from pathlib import Path

from PIL import Image, ImageOps

from splatlab.config.schema import LoggerConfig, WandbMode
from splatlab.report.comparison import Report
from splatlab.report.plots import plots
from splatlab.report.spreadsheet import records
from splatlab.run.wandb_session import open_run

log = logging.getLogger(__name__)


def log_summary(report: Report, folder: Path) -> None:
    """Where the jobs logged, if they used wandb. A failure is only a warning."""
    if not (loggers := report.wandb_loggers()):
        return
    shared = {key: loggers[0][key] for key in ("project", "entity", "group", "tags")}
    mode = WandbMode[loggers[0]["mode"]]
    options = LoggerConfig(mode=mode, name="summary", **shared)
    try:
        import wandb

        rows = records(report)
        images = {
            f"sweep/{name}": [wandb.Image(image, caption=title) for title, image in titled]
            for name, titled in _plots_by_name(report).items()
        }
        with open_run(options, folder, job_type="summary") as run:
            table = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
            run.log({"sweep/table": table, **images})
    except Exception as error:
        log.warning("wandb failed, and has no summary of the sweep: %s", error)


def _plots_by_name(report: Report) -> dict[str, list[tuple[str, Image.Image]]]:
    """Each scene's, with its title. They are padded, since wandb wants one size in a panel."""
    found: dict[str, list[tuple[str, Image.Image]]] = {}
    for comparison in report.comparisons:
        for picture in plots(comparison):
            image = Image.open(io.BytesIO(picture.content))
            found.setdefault(picture.name, []).append((comparison.title, image))
    for titled in found.values():
        size = max(image.width for _, image in titled), max(image.height for _, image in titled)
        titled[:] = [(title, ImageOps.pad(image, size, color="white")) for title, image in titled]
    return found
