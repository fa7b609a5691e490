"""What a report says, before it takes any form."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path, PurePath
from typing import Any

from splatlab.data.messages import counted, listing
from splatlab.data.options import SceneOptions
from splatlab.errors import SplatlabError
from splatlab.report.columns import PSNRS, Metric
from splatlab.report.runs import Run, find_runs
from splatlab.report.statistics import Difference, Estimate, pareto_front
from splatlab.report.variants import Variant, averaged, find_variants, grouped, named_alike


@dataclass(frozen=True)
class Comparison:
    """The variants of one scene, or their means over all scenes."""

    title: str
    variants: Sequence[Variant]
    baseline: Variant | None  # None if it has not finished
    is_average: bool = False

    def measured(self, metrics: Sequence[Metric]) -> list[Metric]:
        """Those that some run gave."""
        given = [run.metrics for variant in self.variants for run in variant.runs]
        return [m for m in metrics if any(values.get(m.key) is not None for values in given)]

    def estimate(self, variant: Variant, metric: Metric) -> Estimate | None:
        return Estimate.of(v / metric.unit for v in variant.samples.get(metric.key, {}).values())

    def difference(self, variant: Variant, metric: Metric) -> Difference | None:
        if self.baseline is None or variant is self.baseline:
            return None
        own, base = self.estimate(variant, metric), self.estimate(self.baseline, metric)
        return Difference.between(own, base) if own and base else None

    @property
    def quality(self) -> Metric:
        """The most corrected PSNR that all variants have, since only like compares with like."""
        scored = [variant for variant in self.variants if "psnr" in variant.samples]
        shared = [m for m in self.measured(PSNRS) if all(m.key in v.samples for v in scored)]
        return shared[-1] if shared else PSNRS[0]

    def points(self, cost: Metric) -> list[tuple[Variant, Estimate, Estimate]]:
        """Each variant's cost and quality."""
        quality = self.quality
        each = ((v, self.estimate(v, cost), self.estimate(v, quality)) for v in self.variants)
        return [(variant, x, y) for variant, x, y in each if x and y]

    def front(self, cost: Metric) -> list[tuple[Variant, Estimate, Estimate]]:
        points = self.points(cost)
        return [points[index] for index in pareto_front([(x, y) for _, x, y in points])]

    @property
    def verdict(self) -> str:
        """Which variant has the best quality, and whether that is more than noise."""
        quality = self.quality
        scored = [(v.label, e) for v in self.variants if (e := self.estimate(v, quality))]
        if len(scored) < 2:
            return ""
        (label, best), *others = sorted(scored, key=lambda pair: -pair[1].mean)
        leads = {name: Difference.between(best, estimate) for name, estimate in others}
        second = others[0][0]
        if level := [name for name, lead in leads.items() if lead.within_noise]:
            noise = f"Within noise of it: {'; '.join(level)}."
        elif any(lead.within_noise is None for lead in leads.values()):
            noise = "It takes two seeds of each to tell that from noise."
        else:
            noise = "That is more than noise."
        return (
            f"Best by {quality.title}: {label}, with {best.mean:.2f} dB, which is "
            f"{leads[second].value:.2f} above {second}. {noise}"
        )

    @property
    def findings(self) -> list[str]:
        """What the first finished run of each variant said at its end."""
        if self.is_average:
            return []
        runs = [(v.label, run) for v in self.variants for run in v.finished[:1]]
        return [
            f"{label}: {text}" for label, run in runs for text in run.metrics.get("findings", ())
        ]


@dataclass(frozen=True)
class Report:
    name: str
    runs: Sequence[Run]
    comparisons: Sequence[Comparison]
    warnings: Sequence[str]

    @classmethod
    def of(cls, folder: Path, baseline: str | None = None) -> "Report":
        """`baseline` holds settings as a row shows them; by default it is the first finished."""
        runs, problems = find_runs(folder)
        runs = list(_with_one_path_a_scene(runs))
        scenes = grouped(runs, lambda run: run.settings.get("data.path"))
        paths = [scene[0].settings.get("data.path") or "demo" for scene in scenes]
        names = [PurePath(path).name for path in paths]
        titles = names if len(set(names)) == len(names) else paths
        variants = named_alike([find_variants(scene) for scene in scenes])
        comparisons = [
            Comparison(title, own, _baseline(own, baseline))
            for title, own in zip(titles, variants, strict=True)
        ]
        if len(scenes) > 1 and (means := averaged(variants)):
            title = f"Mean over {len(scenes)} scenes"
            comparisons.append(Comparison(title, means, _baseline(means, baseline), True))
        if baseline and not any(comparison.baseline for comparison in comparisons):
            labels = "; ".join(variant.label for variant in variants[0] if variant.finished)
            raise SplatlabError(f"No finished variant has {baseline}. There are: {labels}")
        warnings = [*problems, *_unlike_runs(runs, variants), *_unlike_scores(comparisons)]
        return cls(folder.resolve().name, runs, comparisons, list(dict.fromkeys(warnings)))

    def wandb_loggers(self) -> list[dict[str, Any]]:
        """The `logger` settings of the runs that used wandb."""
        return [logger for run in self.runs if (logger := run.logger()).get("backend") == "wandb"]

    @property
    def overall(self) -> Comparison | None:
        """The only scene, or the mean. None if no variant is in all scenes."""
        last = self.comparisons[-1]
        return last if last.is_average or len(self.comparisons) == 1 else None

    @property
    def gpus(self) -> list[str]:
        return _gpus(self.runs)

    @property
    def protocols(self) -> str:
        """A sentence that says what the scores mean."""
        if not (names := _protocols(self.runs)):
            return ""
        departs = any(run.metrics.get("protocol_departures") for run in self.runs)
        but = ", with departures from it" if departs else ""
        return f"Scores follow the {' or the '.join(names)} protocol{but}."

    @property
    def origin(self) -> str:
        done = sum(run.status == "done" for run in self.runs)
        gpus, code = ", ".join(_gpus(self.runs)), ", ".join(_code_versions(self.runs))
        parts = (f"{done} of {len(self.runs)} runs finished", gpus and f"on {gpus}")
        sentences = [" ".join(filter(None, parts)) + (f", with {code}." if code else ".")]
        sentences.append(self.protocols)
        for typed, count in Counter(run.rescored_by for run in self.runs).items():
            if typed:
                sentences.append(f"The scores of {counted(count, 'run')} are from {typed}.")
        return " ".join(filter(None, sentences))


def _with_one_path_a_scene(runs: Sequence[Run]) -> Iterator[Run]:
    """A scene may have been named through a link, or with `..`."""
    first: dict[str, str] = {}
    for run in runs:
        if path := run.settings.get("data.path"):
            path = first.setdefault(os.path.realpath(path), path)
        yield replace(run, settings=run.settings | {"data.path": path}) if path else run


def _baseline(variants: Sequence[Variant], wanted: str | None) -> Variant | None:
    terms = set((wanted or "").split())
    return next((v for v in variants if v.seeds and terms <= set(v.label.split())), None)


def _unlike_runs(runs: Sequence[Run], scenes: Sequence[Sequence[Variant]]) -> Iterator[str]:
    if len(gpus := _gpus(runs)) > 1:
        yield f"The runs differ in GPU ({', '.join(gpus)}): times do not compare."
    if len(versions := _code_versions(runs)) > 1:
        yield f"The runs differ in commit or in code ({', '.join(versions)})."
    for variant in (variant for scene in scenes for variant in scene):
        if len({run.metrics.get("steps") for run in variant.finished}) > 1:
            yield f"The runs of {variant.label} differ in their number of steps."
        for run in variant.finished:
            asked, used = run.settings.get("data.grid"), run.metrics.get("grid")
            if isinstance(asked, int) and used not in (asked, None):
                yield f"A run of {variant.label} ran out of memory, and went on at grid {used}."


def _unlike_scores(comparisons: Sequence[Comparison]) -> Iterator[str]:
    scenes = {
        each.title: [run for variant in each.variants for run in variant.finished]
        for each in comparisons
        if not each.is_average
    }
    if len(names := _protocols([run for runs in scenes.values() for run in runs])) > 1:
        yield (
            f"The scores follow different protocols ({', '.join(names)}), and do not compare. "
            "Score the folder again with splatlab eval and --protocol."
        )
    for title, runs in scenes.items():
        if len({run.metrics.get("test_set") for run in runs} - {None}) > 1:
            yield (
                f"The runs of {title} differ in their held-out photos, or in those photos' size, "
                "masks or background: their scores do not compare."
            )
        for alike in grouped(runs, _scene_settings):
            dated = [run for run in alike if "scene_digest" in run.metrics]
            if len(versions := grouped(dated, lambda run: run.metrics["scene_digest"])) > 1:
                names = [listing([run.folder.path.name for run in each]) for each in versions]
                yield (
                    f"The photos or cameras of {title} changed between its runs "
                    f"({' against '.join(names)}): their scores do not compare."
                )
        for run in runs:
            for departure in run.metrics.get("protocol_departures", ()):
                yield f"Unlike the scores of {title}, the {run.protocol} protocol {departure}."


def _scene_settings(run: Run) -> str:
    """Those that choose among a scene's files."""
    keys = ("trainer.protocol", *(f"data.{field.name}" for field in fields(SceneOptions)))
    return str([run.settings.get(key) for key in keys])


def _protocols(runs: Sequence[Run]) -> list[str]:
    return sorted({run.protocol for run in runs if run.status == "done"})


def _gpus(runs: Sequence[Run]) -> list[str]:
    records = (record for run in runs for record in (*run.starts, run.metrics))
    return sorted({record["device"] for record in records if record.get("device")})


def _code_versions(runs: Sequence[Run]) -> list[str]:
    def version(commit: str | None, digest: str) -> str:
        if commit is None:
            return f"sources {digest}"
        changes = f" changed to sources {digest}" if commit.endswith("-dirty") else ""
        return f"commit {commit[:10]}{changes}"

    starts = (start for run in runs for start in run.starts)
    return sorted(
        {version(start.get("commit"), start.get("source_digest", "")) for start in starts}
    )
