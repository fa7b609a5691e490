"""A sweep's table and plots, as one more wandb run in its group."""

import io
import logging
from pathlib import Path

from PIL import Image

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
        images: dict[str, list[wandb.Image]] = {}
        for comparison in report.comparisons:
            for picture in plots(comparison):
                image = wandb.Image(Image.open(io.BytesIO(picture.png)), caption=comparison.title)
                images.setdefault(f"sweep/{picture.name}", []).append(image)
        with open_run(options, folder, job_type="summary") as run:
            table = wandb.Table(list(rows[0]), [list(row.values()) for row in rows])
            run.log({"sweep/table": table, **images})
    except Exception as error:
        log.warning("wandb failed, and has no summary of the sweep: %s", error)
