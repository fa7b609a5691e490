"""The folder that holds a run, and the rules that keep one run from destroying another."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from splatlab.data.messages import listing
from splatlab.errors import SplatlabError, require
from splatlab.files import Outputs, numbered_paths, writing

SWEEP_FILE = "multirun.yaml"  # as Hydra names it
_MOVE_AWAY = "Move it away, or choose another out=."
_PARTIAL = f".partial-{'[0-9a-f]' * 8}-*"  # as `files.replacing` names them
_OLD_EXPORTS = [
    *(f"splats.{kind}{tail}" for kind in ("ply", "splat", "spz") for tail in ("", ".offset.json")),
    *(f"sparse/0/{name}.bin" for name in ("cameras", "images", "points3D")),
]


def is_our_config(path: Path) -> bool:
    try:
        keys = {line.partition(b":")[0] for line in path.read_bytes().splitlines()}
    except OSError:
        return False
    return {b"recipe", b"tiling", b"strategy"} <= keys


def remove_report(folder: Path) -> None:
    """What `splatlab report` wrote there, once its scores are no longer the folder's."""
    outputs = Outputs(folder)
    for path in (*folder.glob("report.*"), folder / "report-images"):
        outputs.remove(path)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, path: str | Path) -> "RunFolder":
        return cls(Path(path).expanduser().resolve())

    @classmethod
    def create_dated(cls) -> "RunFolder":
        """A new folder under `outputs`, also where several runs start in one second."""
        for path in numbered_paths(Path(time.strftime("outputs/%Y-%m-%d/%H-%M-%S"))):
            with writing(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    path.mkdir()
                    break
                except FileExistsError:
                    continue
        return cls.at(path)

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def metrics(self) -> Path:
        """Written last: a run that has it is finished."""
        return self.path / "metrics.json"

    @property
    def history(self) -> Path:
        return self.path / "metrics.csv"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoints" / "last.ckpt"

    @property
    def splats(self) -> Path:
        return self.path / "splats.ply"

    @property
    def splats_offset(self) -> Path:
        return self.path / "splats.ply.offset.json"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def renders(self) -> Path:
        return self.path / "renders"

    @property
    def seams(self) -> Path:
        return self.path / "seams"

    @property
    def provenance(self) -> Path:
        return self.path / "provenance.json"

    @property
    def trace(self) -> Path:
        return self.path / "trace.json"

    @property
    def evaluation(self) -> Path:
        return self.path / "eval.json"

    @property
    def exports(self) -> Path:
        return self.path / "export"

    @property
    def resume_command(self) -> str:
        return f"splatlab train resume={shlex.quote(str(self.path))}"

    def check_replaceable(self, needed: str | None) -> None:
        """Raise if a sweep is here, or `clear` would remove `needed` or what no run wrote."""
        is_sweep = (self.path / SWEEP_FILE).exists()
        require(not is_sweep, f"{self.path} holds a sweep. Choose another out=.")
        found = [path for path in self._contents() if path.exists()]
        names = ", ".join(path.name for path in found)
        require(
            not found or self.has_run_config(),
            f"{self.path} is not a run's folder, and a run would replace its {names}. "
            "Choose another out=.",
        )
        require(
            needed is None or Path(needed).expanduser().resolve() not in found,
            f"The run would replace {needed}, from which it starts. Choose another out=.",
        )

    def check_free(self, may_hold_run: bool) -> None:
        """Raise if another process works here or, unless that is allowed, a run is here."""
        if self.path.exists():
            require(self.path.is_dir(), f"out={self.path} is a file, not a folder.")
            with self.claimed(may_hold_run):
                pass

    @contextmanager
    def claimed(self, may_hold_run: bool) -> Iterator[None]:
        """Hold the folder for this process. The system lifts the lock if the process dies."""
        lock = FileLock(self.path / ".lock", timeout=0)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise SplatlabError(f"Another process is training in {self.path}.") from None
        try:
            found = [path.name for path in self._contents() if path.exists()]
            require(
                may_hold_run or not found,
                f"{self.path} already holds a run ({', '.join(found)}). Choose another out=, "
                f"replace it with overwrite=true, or go on with: {self.resume_command}",
            )
            yield
        finally:
            lock.release()

    def prepare(self, results: Sequence[Path], keep_run: bool) -> None:
        """Make way for a run that will write `results`. Raises, if the user's files are there."""
        with writing(self.path):
            outputs = self._outputs(results)
            outputs.check(results, _MOVE_AWAY)
            if not keep_run:
                self.clear()
            outputs.reserve([self.config])
            folders = (self.path, self.checkpoint.parent, self.seams)
            partial = [path for folder in folders for path in folder.glob(_PARTIAL)]
            for path in (*partial, *self.renders.rglob(_PARTIAL)):  # of a killed process
                path.unlink(missing_ok=True)

    @contextmanager
    def writing(self, results: Sequence[Path]) -> Iterator[None]:
        outputs = Outputs(self.path)
        with outputs.writing(results, _MOVE_AWAY):
            outputs.reserve(results)
            yield

    def clear(self) -> None:
        """Remove the run, its exports, videos and report, but no file of the user's."""
        with writing(self.path):
            self.mark_unfinished()
            outputs = self._outputs()
            results = (self.splats, self.splats_offset, self.trace, *self.path.glob("*.mp4"))
            for path in (*results, self.renders, self.seams, self.exports):
                outputs.remove(path)
            remove_report(self.path)
            events = self.tensorboard.glob("events.out.tfevents.*") if self.has_run_config() else ()
            for path in (*events, self.checkpoint, self.history, self.provenance, self.config):
                path.unlink(missing_ok=True)

    def mark_unfinished(self) -> None:
        """Remove the scores, which further steps would make untrue."""
        self.metrics.unlink(missing_ok=True)
        self._outputs().remove(self.evaluation)

    def has_run_config(self) -> bool:
        """It is the first file that a run writes, and the last that `clear` removes."""
        return is_our_config(self.config)

    def _outputs(self, results: Sequence[Path] = ()) -> Outputs:
        """Release 0.1.0 kept no list of its files. In its runs, they are known by their names."""
        outputs = Outputs(self.path)
        if self.has_run_config() and not outputs.lists(self.config):
            known = [*results, self.splats, self.splats_offset, self.trace, self.evaluation]
            known += [path for path in self.seams.glob("*.png") if path.stem.isdecimal()]
            known += [path for pattern in _OLD_EXPORTS for path in self.exports.glob(pattern)]
            outputs.record(path for path in known if not outputs.lists(path))
        return outputs

    def _contents(self) -> tuple[Path, ...]:
        results = (self.metrics, self.evaluation, self.splats, self.renders, self.seams)
        return (*results, self.checkpoint, self.history, self.trace, self.provenance, self.config)


@dataclass(frozen=True)
class SavedRun:
    """What `resume=`, `eval` and `export` are pointed at."""

    checkpoint: Path | None  # None if the run died before its first
    folder: RunFolder | None  # None for a checkpoint that is not its run's latest

    @classmethod
    def at(cls, given: str | Path) -> "SavedRun":
        path = Path(given).expanduser().resolve()
        if path.is_file():
            require(
                path.suffix.lower() not in (".ply", ".splat", ".spz"),
                f"{path} holds splats alone. Name a run's folder or a checkpoint. `splatlab view` "
                "shows a PLY, and model.init_ply= trains on from one.",
            )
            folder = RunFolder(path.parent.parent)
            return cls(path, folder if folder.checkpoint == path else None)
        require(path.is_dir(), f"{path} does not exist.")
        folder = RunFolder(path)
        if folder.checkpoint.is_file():
            return cls(folder.checkpoint, folder)
        if not folder.config.is_file():
            inner = sorted(file.parents[1].name for file in path.glob("*/checkpoints/last.ckpt"))
            hint = f" Name one of the runs in it: {listing(inner)}." if inner else ""
            raise SplatlabError(f"{path} holds no run: it has no {folder.config.name}.{hint}")
        require(not folder.metrics.exists(), f"{path} holds a finished run without a checkpoint.")
        return cls(None, folder)

    def require_checkpoint(self) -> Path:
        if self.checkpoint is None:
            raise SplatlabError(f"{self.folder and self.folder.path} has no checkpoint yet.")
        return self.checkpoint
