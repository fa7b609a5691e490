"""`viewer=true`: following a run as it trains."""

import logging
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lightning import Callback, Trainer

from splatlab.distributed.ranks import LostRank
from splatlab.errors import Stopped
from splatlab.geometry.bearings import Bearings
from splatlab.models.splat.module import SplatModule
from splatlab.models.splat.sharded_module import ShardedModule
from splatlab.run.saved_splats import scene_bearings
from splatlab.training.callbacks import StopRequest
from splatlab.training.meters import Meters
from splatlab.training.run_module import RunModule
from splatlab.viewer.server import listening, url_of
from splatlab.viewer.subject import Photos, Subject
from splatlab.viewer.tabs import Tabs
from splatlab.viewer.widgets import Text

if TYPE_CHECKING:
    from viser import ViserServer

log = logging.getLogger(__name__)

_MAX_SPLATS = 500_000  # 16 MB at each refresh
_REFRESH_SECONDS = 1.0
_TRAINING_PER_REFRESH = 9  # a tab that only watches takes a tenth of the time at most
_LAST_WORD_SECONDS = 0.5  # viser drops what it has not sent when it stops


@contextmanager
def following(
    module: RunModule, meters: Meters, host: str, port: int | None
) -> Iterator[list[Callback]]:
    assert isinstance(module, SplatModule)
    with listening(host, port) as server:
        viewer = LiveViewer(server, module, meters)
        log.info("The viewer is at %s", viewer.url)
        try:
            yield [viewer]
        except Stopped as stop:
            viewer.announce_end("Stopped and saved" if stop.is_saved else "Stopped", str(stop))
            raise
        except Exception as error:
            viewer.announce_end("Training has failed", str(error))
            raise
        config = module.config
        command = f"See the result with: splatlab view {shlex.quote(str(config.out))}"
        title = f"Finished at step {module.model.steps_done:,}"
        viewer.announce_end(title, command if config.trainer.save else "Nothing was saved.")


class LiveViewer(Callback):
    """Serves the tabs between two steps, on the training thread and with the run's clock stopped.

    With no tab open, a step costs it a look at a few flags, and viser's threads sleep.
    """

    def __init__(self, server: "ViserServer", module: SplatModule, meters: Meters) -> None:
        self.url = url_of(server)
        self._server, self._module, self._meters = server, module, meters
        self._tabs = Tabs(server, _MAX_SPLATS, full_render=module.model.device.type == "cuda")
        self._state = Text(server.gui, order=-2)
        self._state.show(["Getting ready. The splats appear after the first step."])
        self._pause = server.gui.add_checkbox("Pause", False, order=-1)
        self._pause.on_update(self._tabs.wake)
        self._has_started = self._has_failed = False
        self._shown: tuple[int, Photos] | None = None  # the step and cameras of the last refresh
        self._next_refresh = self._next_answer = 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if not self._has_started:
            self._has_started = True
            self._state.show(["Training."])
        if self._pause.value:
            self._guarded(lambda: self._stay_paused(trainer))
        elif self._tabs or self._tabs.asked.is_set():
            self._guarded(self._serve_if_due)

    def on_train_end(self, *_: Any) -> None:
        self._state.show(["Training has ended. The run is being saved."])
        self._pause.disabled = True
        if self._server.get_clients():
            self._next_refresh = 0
            self._guarded(self._serve_if_due)

    def announce_end(self, title: str, details: str) -> None:
        """As a notification, since the page dims its panel once the server has gone."""
        self._state.show([f"{title}."])
        clients = self._server.get_clients().values()
        for client in clients:
            client.add_notification(title, details.encode(errors="replace").decode())
            client.flush()
        if clients:
            self._server.flush()
            time.sleep(_LAST_WORD_SECONDS)

    def _guarded(self, serve: Callable[[], None]) -> None:
        try:
            if not self._has_failed:
                serve()
        except LostRank:
            raise
        except Exception as error:
            self._has_failed = True
            message = f"The viewer has stopped, and training goes on: {error!r}"
            log.warning("%s", message)
            with suppress(Exception):
                self._state.show([message])

    def _serve_if_due(self) -> None:
        now = time.monotonic()
        refresh = now >= self._next_refresh
        if not refresh and not (self._tabs.asked.is_set() and now >= self._next_answer):
            return
        with self._meters.paused():
            start = time.monotonic()  # once the device has finished the step
            self._tabs.serve(self._subject(refresh))
        end = time.monotonic()
        self._next_answer = end + (end - start)  # even a moving view leaves half the time
        if refresh:
            self._next_refresh = end + max(_REFRESH_SECONDS, _TRAINING_PER_REFRESH * (end - start))

    def _stay_paused(self, trainer: Trainer) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        stop = next(callback for callback in callbacks if isinstance(callback, StopRequest))
        log.info("Paused at step %d. Go on at %s", self._module.model.steps_done, self.url)
        self._state.show(["Paused."])
        with self._meters.paused():
            subject = self._subject(refresh=True)
            self._tabs.wake()
            while self._pause.value and stop.signal is None:
                if self._tabs.asked.wait(0.1):
                    self._tabs.serve(subject)
                if isinstance(self._module, ShardedModule) and self._module.is_asked_to_stop():
                    break
        self._state.show(["Training."])
        stop.on_train_batch_end(trainer)  # its own turn came before the pause

    def _subject(self, refresh: bool) -> Subject:
        module, model = self._module, self._module.model
        if refresh or self._shown is None:
            cameras = module.refined_cameras() or [photo.camera for photo in model.scene.photos]
            photos = Photos(model.scene, cameras, module.data.cache.__getitem__, module.data.grid)
            self._shown = model.steps_done, photos
        step, photos = self._shown
        title = f"A run of {model.schedule.max_steps:,} steps"
        return Subject(title, module.renderer(), self._bearings, photos, step)

    @cached_property
    def _bearings(self) -> Bearings:
        scene = self._module.model.scene
        return scene_bearings(scene, [photo.camera for photo in scene.photos])
