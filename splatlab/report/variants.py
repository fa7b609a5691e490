"""Finding what varies: runs that differ only in their seed are one variant."""

import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from splatlab.report.runs import Run

T = TypeVar("T")
Samples = dict[int, float]  # by seed

_FILE = "file"
_NAMES_NOTHING = ("seed", "data.path", "out", "overwrite", "repeat", "logger")


@dataclass(frozen=True)
class Variant:
    settings: dict[str, str]  # those that tell it from the others
    runs: Sequence[Run]
    samples: dict[str, Samples]  # by the keys of metrics.json

    @property
    def label(self) -> str:
        if _FILE in self.settings:
            return self.settings[_FILE]
        return " ".join(f"{key}={value}" for key, value in self.settings.items()) or "base"

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.status == "done"]

    @property
    def seeds(self) -> int:
        return max(map(len, self.samples.values()), default=0)

    @property
    def trouble(self) -> str:
        """Why runs of it are missing."""
        causes = Counter((run.status, run.reason) for run in self.runs if run.status != "done")
        return "; ".join(f"{n} {status}: {reason}" for (status, reason), n in causes.items())


def find_variants(runs: Sequence[Run]) -> list[Variant]:
    """Of one scene. They are named by their overrides, or where those fail, by their configs."""
    files = [run for run in runs if run.file]
    return [*_trained([run for run in runs if not run.file]), *_files(files)]


def _files(runs: Sequence[Run]) -> list[Variant]:
    """A row for each, named by its path where another has its name."""
    names = Counter(run.metrics["name"] for run in runs)
    labels = [run.file if names[run.metrics["name"]] > 1 else run.metrics["name"] for run in runs]
    return [
        Variant({_FILE: label}, [run], _samples([run]))
        for label, run in zip(labels, runs, strict=True)
    ]


def _trained(runs: Sequence[Run]) -> list[Variant]:
    groups: list[list[Run]] = []
    for run in runs:
        if own := next((g for g in groups if all(_alike(run, other) for other in g)), None):
            own.append(run)
        else:
            groups.append([run])
    first = [min(group, key=lambda run: run.overrides is None) for group in groups]
    names: list[dict[str, str]] = [{} for _ in groups]
    if all(run.overrides is not None for run in first):
        names = _differing([run.overrides or {} for run in first], absence_counts=True)
    for absence_counts in (False, True):
        for same in grouped(range(len(names)), lambda index: str(names[index])):
            further = _differing([first[index].settings for index in same], absence_counts)
            for index, settings in zip(same, further, strict=True):
                names[index] = names[index] | settings
    return [
        Variant(name, group, _samples(group)) for name, group in zip(names, groups, strict=True)
    ]


def named_alike(scenes: Sequence[Sequence[Variant]]) -> list[list[Variant]]:
    """Where it takes more settings to tell a variant apart in one scene, all scenes name those."""
    trained = [variant for scene in scenes for variant in scene if _FILE not in variant.settings]

    def fullest_name(variant: Variant, scene: Sequence[Variant]) -> dict[str, str]:
        longer = (
            other.settings
            for other in trained
            if other.settings.items() > variant.settings.items()
            and all(other.settings != neighbour.settings for neighbour in scene)
            and _alike(variant.runs[0], other.runs[0], but=("seed", "data.path"))
        )
        return max(longer, key=len, default=variant.settings)

    return [[replace(v, settings=fullest_name(v, scene)) for v in scene] for scene in scenes]


def averaged(scenes: Sequence[Sequence[Variant]]) -> list[Variant]:
    """The variants that all scenes have, with each seed's mean over the scenes."""
    result = []
    for same in grouped((variant for scene in scenes for variant in scene), lambda v: v.label):
        if len(same) < len(scenes):
            continue
        samples = {}
        for key, own in same[0].samples.items():
            each = [variant.samples.get(key, {}) for variant in same]
            seeds = [seed for seed in own if all(seed in values for values in each)]
            if seeds:
                samples[key] = {s: statistics.fmean(values[s] for values in each) for s in seeds}
        result.append(Variant(same[0].settings, [run for v in same for run in v.runs], samples))
    return result


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _alike(a: Run, b: Run, but: Iterable[str] = ("seed",)) -> bool:
    """A key that only one has is idle, or from a later release, unless it is a further loss's."""
    first, second = a.settings, b.settings
    if a.left_open is not None and b.left_open is not None:
        first, second = a.left_open | first, b.left_open | second
    if any(key.startswith("model.losses.") for key in first.keys() ^ second.keys()):
        return False
    return all(first[key] == second[key] for key in first.keys() & second.keys() - {*but})


def _differing(each: Sequence[Mapping[str, Any]], absence_counts: bool) -> list[dict[str, str]]:
    def varies(key: str) -> bool:
        values = {repr(own.get(key, ...)) for own in each if absence_counts or key in own}
        return len(values) > 1 and key not in _NAMES_NOTHING and not key.startswith("logger.")

    return [dict(_shown(key, value) for key, value in own.items() if varies(key)) for own in each]


def _shown(key: str, value: Any) -> tuple[str, str]:
    text = str(value)
    if key.endswith("._target_"):
        return key.removesuffix("._target_"), text.rpartition(".")[2]
    return key, {"True": "true", "False": "false", "None": "null"}.get(text, text)


def _samples(runs: Sequence[Run]) -> dict[str, Samples]:
    """Runs that repeat a seed are averaged, since they say nothing of the spread over seeds."""
    values: dict[str, dict[int, list[float]]] = {}
    for run in runs:
        for key, value in _with_idle_corrections(run.metrics).items():
            if isinstance(value, int | float):
                values.setdefault(key, {}).setdefault(run.settings["seed"], []).append(value)
    return {
        key: {seed: statistics.fmean(repeats) for seed, repeats in by_seed.items()}
        for key, by_seed in values.items()
    }


def _with_idle_corrections(metrics: dict[str, Any]) -> dict[str, Any]:
    """Where no camera was refined and no lens learnt, those corrections leave a score as it is."""
    return {
        "psnr_lens": metrics.get("psnr"),
        "ssim_lens": metrics.get("ssim"),
        "psnr_pose_aligned": metrics.get("psnr"),
        "psnr_pose_aligned_color_corrected": metrics.get("psnr_color_corrected"),
        **metrics,
    }
