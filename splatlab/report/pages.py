"""`splatlab report`: report.html, report.md with its pictures, and report.csv."""

import base64
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from splatlab.files import write_file
from splatlab.report import seams
from splatlab.report.comparison import Report
from splatlab.report.plots import Picture, plots
from splatlab.report.spreadsheet import csv_text
from splatlab.report.table import Table, printable

_PICTURES = "report-images"


@dataclass(frozen=True)
class Section:
    title: str
    table: Table
    plots: list[Picture]
    seams: list[Picture]


def write_report(report: Report, folder: Path) -> Path:
    """Returns the page."""
    sections = [
        Section(each.title, Table.of(each), list(plots(each)), list(seams.seam_pictures(each)))
        for each in report.comparisons
    ]
    for number, section in enumerate(sections):
        for picture in (*section.plots, *section.seams):
            write_file(folder / _link(number, picture), picture.png)
    texts = {
        "report.csv": csv_text(report),
        "report.md": "\n\n".join(_markdown(report, sections)) + "\n",
        "report.html": _html(report, sections),
    }
    for name, text in texts.items():
        write_file(folder / name, text.encode(errors="replace"))  # a path need not be UTF-8
    return folder / "report.html"


def _html(report: Report, sections: Sequence[Section]) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    source = Path(__file__).with_name("report.html.j2").read_text(encoding="utf-8")
    template = environment.from_string(source)
    return template.render(report=report, sections=sections, seam_legend=seams.LEGEND)


def _markdown(report: Report, sections: Sequence[Section]) -> Iterator[str]:
    yield f"# {_escaped(report.name)}"
    yield _escaped(report.origin)
    yield from (f"**Warning:** {_escaped(warning)}" for warning in report.warnings)
    for number, section in enumerate(sections):
        yield f"## {_escaped(section.title)}"
        yield _markdown_table(section.table)
        yield " ".join(section.table.notes)
        for picture in (*section.plots, *section.seams):
            if section.seams and picture is section.seams[0]:
                yield f"### Seams\n\n{seams.LEGEND}"
            yield f"{_escaped(picture.caption)}\n\n![{picture.name}]({_link(number, picture)})"


def _markdown_table(table: Table) -> str:
    trouble = any(row.trouble for row in table.rows)
    lines = [["variant", *table.headings, *["trouble"] * trouble]]
    lines.append(["---", *["---:"] * len(table.headings), *["---"] * trouble])
    for row in table.rows:
        lines.append([_escaped(row.label), *table.padded(row), *[_escaped(row.trouble)] * trouble])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _escaped(text: str) -> str:
    """An underscore within a word is no markup, and most keys have one."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _link(section: int, picture: Picture) -> str:
    return f"{_PICTURES}/{section}-{picture.name}.png"
