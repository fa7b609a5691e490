"""What a report says, before it takes any form."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from splatlab.errors import SplatlabError
from splatlab.report.runs import Run, find_runs
from splatlab.report.statistics import Difference, Estimate, pareto_front
from splatlab.report.variants import Variant, averaged, find_variants, grouped


@dataclass(frozen=True)
class Metric:
    key: str  # in metrics.json
    title: str
    digits: int
    unit: float = 1.0


PSNRS = (
    Metric("psnr", "PSNR", 2),
    Metric("psnr_pose_aligned", "PSNR, pose-aligned", 2),
    Metric("psnr_color_corrected", "PSNR, colour-corrected", 2),
    Metric("psnr_pose_aligned_color_corrected", "PSNR, aligned and corrected", 2),
)
SCORES = (*PSNRS, Metric("ssim", "SSIM", 4))
COSTS = {
    "time": Metric("train_seconds", "time, s", 1),
    "memory": Metric("peak_gpu_bytes", "memory, GiB", 2, 2**30),
}
COUNTS = (Metric("num_gaussians", "splats", 0), Metric("steps", "steps", 0))
PROFILE = (
    Metric("profile.step_ms", "step, ms", 2),
    Metric("profile.data_wait_share", "data wait, %", 2, 0.01),
    Metric("profile.gpu_wait_share", "GPU wait, %", 1, 0.01),
)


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
        return [points[index] for index in pareto_front([(x.mean, y.mean) for _, x, y in points])]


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
        scenes = grouped(runs, lambda run: run.settings.get("data.path"))
        paths = [scene[0].settings.get("data.path") or "demo" for scene in scenes]
        names = [PurePath(path).name for path in paths]
        titles = names if len(set(names)) == len(names) else paths
        variants = [find_variants(scene) for scene in scenes]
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
        warnings = [*problems, *_unlike_runs(runs, variants)]
        return cls(folder.resolve().name, runs, comparisons, warnings)

    def wandb_loggers(self) -> list[dict[str, Any]]:
        """The `logger` settings of the runs that used wandb."""
        return [logger for run in self.runs if (logger := run.logger()).get("backend") == "wandb"]

    @property
    def origin(self) -> str:
        done = sum(run.status == "done" for run in self.runs)
        cards, code = ", ".join(_cards(self.runs)), ", ".join(_code_versions(self.runs))
        parts = (f"{done} of {len(self.runs)} runs finished", cards and f"on {cards}")
        return " ".join(filter(None, parts)) + (f", with {code}." if code else ".")


def _baseline(variants: Sequence[Variant], wanted: str | None) -> Variant | None:
    terms = set((wanted or "").split())
    return next((v for v in variants if v.seeds and terms <= set(v.label.split())), None)


def _unlike_runs(runs: Sequence[Run], scenes: Sequence[Sequence[Variant]]) -> Iterator[str]:
    if len(cards := _cards(runs)) > 1:
        yield f"The runs differ in card ({', '.join(cards)}): times do not compare."
    if len(versions := _code_versions(runs)) > 1:
        yield f"The runs differ in commit or in code ({', '.join(versions)})."
    for variant in (variant for scene in scenes for variant in scene):
        if len({run.metrics.get("steps") for run in variant.finished}) > 1:
            yield f"The runs of {variant.label} differ in their number of steps."
        for run in variant.finished:
            asked, used = run.settings.get("data.grid"), run.metrics.get("grid")
            if isinstance(asked, int) and used not in (asked, None):
                yield f"A run of {variant.label} ran out of memory, and went on at grid {used}."


def _cards(runs: Sequence[Run]) -> list[str]:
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
