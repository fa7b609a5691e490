"""`splatlab report`: report.html, report.md with its pictures, report.csv and report.tex."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from splatlab.files import Outputs, write_file
from splatlab.report import views
from splatlab.report.comparison import Comparison, Report
from splatlab.report.latex import latex_text
from splatlab.report.paper import PaperTable, by_scene
from splatlab.report.plots import Picture, plots
from splatlab.report.spreadsheet import csv_text
from splatlab.report.table import Table, printable

_PICTURES = "report-images"
_OLD_STARTS = {  # release 0.1.0 kept no list of its files
    "report.html": r"(?s).*<title>[^<]* · splatlab</title>",
    "report.md": r"# .*\n\n\d+ of \d+ runs finished",
    "report.csv": r"scene,variant,.*is_baseline,seeds,",
}


@dataclass(frozen=True)
class Gallery:
    kind: str
    pictures: list[Picture]
    title: str
    legend: str = ""


@dataclass(frozen=True)
class Section:
    """Of one scene, or of the mean over scenes."""

    number: int
    comparison: Comparison
    table: Table
    galleries: list[Gallery]

    @classmethod
    def of(cls, number: int, comparison: Comparison) -> "Section":
        worst, seams = views.worst_views(comparison), views.seam_pictures(comparison)
        galleries = [
            Gallery("views", list(worst), "The worst held-out view", views.WORST_LEGEND),
            Gallery("plots", list(plots(comparison)), "Plots"),
            Gallery("seams", list(seams), "Seams", views.SEAM_LEGEND),
        ]
        return cls(number, comparison, Table.of(comparison), [g for g in galleries if g.pictures])

    def link(self, picture: Picture) -> str:
        return f"{_PICTURES}/{self.number}-{picture.name}.{picture.format}"


def write_report(report: Report, folder: Path) -> Path:
    """Returns the page. It replaces an earlier report, and no other file."""
    sections = [Section.of(*numbered) for numbered in enumerate(report.comparisons)]
    sections.sort(key=lambda section: not section.comparison.is_average)
    texts = {
        "report.csv": csv_text(report),
        "report.tex": latex_text(report),
        "report.md": "\n\n".join(_markdown(report, sections)) + "\n",
        "report.html": _html(report, sections),
    }
    files = {
        folder / section.link(picture): picture.content
        for section in sections
        for gallery in section.galleries
        for picture in gallery.pictures
    }
    # A path need not be UTF-8.
    files |= {folder / name: text.encode(errors="replace") for name, text in texts.items()}
    outputs = Outputs(folder, recognize=_is_of_the_release)
    with outputs.writing(files, "Move it away, or name another folder with --out."):
        outputs.remove(folder / _PICTURES)
        for path, content in files.items():
            write_file(path, content)
    return folder / "report.html"


def _is_of_the_release(path: Path) -> bool:
    if path.parent.name == _PICTURES:
        return bool(re.fullmatch(r"\d+-(time|memory|loss|validation|seam-\d+-\d+)\.png", path.name))
    with path.open(encoding="utf-8", errors="replace") as file:
        return path.name in _OLD_STARTS and bool(re.match(_OLD_STARTS[path.name], file.read(2**16)))


def _html(report: Report, sections: Sequence[Section]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    source = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    template = environment.from_string(source)
    return template.render(report=report, sections=sections, by_scene=by_scene(report))


def _markdown(report: Report, sections: Sequence[Section]) -> Iterator[str]:
    yield f"# {_escaped(report.name)}"
    yield _escaped(report.origin)
    yield from (f"**Warning:** {_escaped(warning)}" for warning in report.warnings)
    if tables := by_scene(report):
        yield "## Scene by scene"
        yield from map(_paper_table, tables)
    for section in sections:
        comparison = section.comparison
        yield f"## {_escaped(comparison.title)}"
        if comparison.verdict:
            yield _escaped(comparison.verdict)
        yield _results_table(section.table)
        yield " ".join(section.table.notes)
        yield from (f"**Finding:** {_escaped(finding)}" for finding in comparison.findings)
        for gallery in section.galleries:
            yield f"### {gallery.title}\n\n{gallery.legend}".strip()
            for picture in gallery.pictures:
                yield f"{_escaped(picture.caption)}\n\n![{picture.name}]({section.link(picture)})"


def _results_table(table: Table) -> str:
    trouble = any(row.trouble for row in table.rows)
    lines = [["variant", *table.headings, *["trouble"] * trouble]]
    lines.append(["---", *["---:"] * len(table.headings), *["---"] * trouble])
    for row in table.rows:
        lines.append([_escaped(row.label), *table.padded(row), *[_escaped(row.trouble)] * trouble])
    return _pipes(lines)


def _paper_table(table: PaperTable) -> str:
    lines = [
        [table.title, *map(_escaped, table.headings)],
        ["---", *["---:"] * len(table.headings)],
    ]
    for label, entries in table.rows.items():
        lines.append(
            [_escaped(label), *(f"**{e.text}**" if e.is_best else e.text for e in entries)]
        )
    return _pipes(lines)


def _pipes(lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    """An underscore within a word is no markup, and most keys have one."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
