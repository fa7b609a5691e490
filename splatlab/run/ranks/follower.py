"""The ranks other than the first. They read the scene, and nothing of the run's folder."""

from collections.abc import Callable

from splatlab.config.convert import from_plain, to_plain
from splatlab.config.schema import RunConfig
from splatlab.errors import Stopped
from splatlab.models.splat.build import build_splats
from splatlab.run.console import muted
from splatlab.run.ranks.lockstep import Lockstep
from splatlab.run.ranks.team import Team
from splatlab.training.callbacks.stop_request import StopRequest
from splatlab.training.checkpoint import Checkpoint, train_photo_names
from splatlab.training.loop import fit
from splatlab.training.meters import Metrics
from splatlab.training.run_module import Model
from splatlab.training.trackers import Tracker


def lead(team: Team, config: RunConfig, model: Model, train: Callable[[], Metrics]) -> Metrics:
    """The first rank's side. The others resume from its model, and end as its `train` does."""
    about = (model.scene.frame, train_photo_names(model.scene))
    team.send(Checkpoint(to_plain(config), model.state_dict(), {}, *about).to_plain())
    try:
        metrics = train()
    except Stopped as stop:
        team.send((None, (str(stop), int(stop.signal))))
        raise
    team.send((metrics, None))
    return metrics


def follow(team: Team) -> Metrics:
    """Take the steps in silence. Returns the first rank's metrics."""
    with muted():
        checkpoint = Checkpoint.from_plain(team.receive())
        config = team.within_share(from_plain(checkpoint.config))
        module = build_splats(config, team.device, checkpoint, ranks=team.ranks)
        del checkpoint
        module.load_photos()

        stop = StopRequest()
        lockstep = Lockstep(module, stop, Tracker(), config.trainer.log_every)
        with stop.listening():
            fit(module, [lockstep], strategy=team.strategy)
            lockstep.finish()
            metrics, stopped = team.receive()
    if stopped:
        raise Stopped(*stopped)
    return metrics
