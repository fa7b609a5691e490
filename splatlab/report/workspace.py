"""`splatlab report --wandb`: a saved wandb workspace for the runs of a sweep."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from splatlab.errors import SplatlabError, require
from splatlab.report.comparison import Report

if TYPE_CHECKING:
    from wandb_workspaces.workspaces import Workspace

AXIS = "pixels_seen"


def publish(report: Report) -> str:
    """Returns the workspace's address."""
    loggers = report.wandb_loggers()
    require(bool(loggers), "--wandb has nothing to show: none of these runs used logger=wandb.")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb
        import wandb_workspaces  # noqa: F401
    except ImportError as error:
        raise SplatlabError("--wandb needs `pip install wandb-workspaces`.") from error

    project = loggers[0]["project"] or os.environ.get("WANDB_PROJECT", "splatlab")
    try:
        is_online = wandb.setup().settings.mode in ("online", "run")
        require(is_online, "--wandb needs a server, and wandb is set to be offline or disabled.")
        require(wandb.login(prompt=False, verify=False), "--wandb needs `wandb login` first.")
        entity = (
            loggers[0]["entity"] or os.environ.get("WANDB_ENTITY") or wandb.Api().default_entity
        )
        if not entity:
            raise SplatlabError("wandb has no default entity for you: set WANDB_ENTITY.")
        groups = sorted({logger["group"] for logger in loggers if logger["group"]})
        return workspace(entity, project, report.name, groups).save().url
    except SplatlabError:
        raise
    except Exception as error:
        raise SplatlabError(f"wandb did not save the workspace: {error}") from error


def workspace(entity: str, project: str, name: str, groups: Sequence[str]) -> "Workspace":
    """Without `groups`, it shows all the project's runs."""
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as ws

    def curve(key: str, log_y: bool = False) -> panels.LinePlot:
        return panels.LinePlot(title=key, x=AXIS, y=[key], log_y=log_y)

    def quality_against(cost: str) -> panels.ScatterPlot:
        x, y = panels.SummaryMetric(cost), panels.SummaryMetric("psnr")
        return panels.ScatterPlot(title=f"psnr against {cost}", x=x, y=y)

    sections: dict[str, list[Any]] = {
        "Quality": [curve("val/psnr"), curve("val/ssim"), curve("train/loss", log_y=True)],
        "Speed": [curve("step_ms"), curve("train_seconds"), quality_against("train_seconds")],
        "Memory": [
            curve("peak_gpu_bytes"),
            curve("num_gaussians"),
            quality_against("peak_gpu_bytes"),
        ],
        "Renders": [
            panels.MediaBrowser(media_keys=["renders"], num_columns=1),
            panels.WeavePanelSummaryTable(table_name="render_table"),
        ],
    }
    return ws.Workspace(
        entity=entity,
        project=project,
        name=name,
        sections=[ws.Section(name=k, panels=v, is_open=True) for k, v in sections.items()],
        settings=ws.WorkspaceSettings(x_axis=AXIS, max_runs=50),
        # As text, since the library would turn its own expressions into text without escapes.
        runset_settings=ws.RunsetSettings(
            filters=f"Metric('Group') in {list(groups)!r}" if groups else ""
        ),
    )
