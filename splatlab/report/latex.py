r"""report.tex: tables for `\input`, which need the booktabs package."""

from splatlab.report.comparison import Report
from splatlab.report.paper import Entry, PaperTable, by_scene, overview
from splatlab.report.table import printable

_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        **{character: f"{{{character}}}" for character in "[]*"},  # or a row's end would take them
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


def latex_text(report: Report) -> str:
    comments = [r"Written by splatlab. It needs \usepackage{booktabs}.", report.origin]
    comments += [f"Warning: {warning}" for warning in report.warnings]
    tables = filter(None, [overview(report), *by_scene(report)])
    parts = ["\n".join(f"% {printable(comment)}" for comment in comments)]
    parts += [_table(table, _method(report)) for table in tables if table.headings]
    return "\n\n".join(parts) + "\n"


def _method(report: Report) -> str:
    seeds = sorted({v.seeds for each in report.comparisons for v in each.variants} - {0})
    means = f"Means over {' to '.join(map(str, seeds[:: len(seeds) - 1 or 1]))} seeds."
    gpus = f"Measured on {', '.join(report.gpus)}."
    return " ".join(
        [report.protocols, *[means] * (max(seeds, default=0) > 1), *[gpus] * bool(report.gpus)]
    )


def _table(table: PaperTable, method: str) -> str:
    rows = [[_escaped(label), *map(_entry, entries)] for label, entries in table.rows.items()]
    lines = [
        r"\begin{table*}",
        r"\centering\footnotesize",
        rf"\caption{{{_escaped(f'{table.title}. {method}')}}}",
        r"\smallskip",
        rf"\begin{{tabular}}{{l{'r' * len(table.headings)}}}",
        r"\toprule",
        _row(["", *map(_heading, table.headings)]),
        r"\midrule",
        *map(_row, rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines)


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"


def _heading(text: str) -> str:
    """What follows a comma goes on a second line, to keep the table narrow."""
    lines = r"\\".join(map(_escaped, text.split(", ", 1)))
    return rf"\shortstack[r]{{{lines}}}" if ", " in text else lines


def _entry(entry: Entry) -> str:
    return rf"\textbf{{{entry.text}}}" if entry.is_best else entry.text or "--"


def _escaped(text: str) -> str:
    return printable(text).translate(_ESCAPES)
