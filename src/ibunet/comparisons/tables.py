"""Rows of statistics as tables of text, and those as Markdown and LaTeX."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ibunet.comparisons.rows import Row
from ibunet.comparisons.trials import SCORES
from ibunet.metrics.statistics import Estimate

_STARS = (0.05, 0.01, 0.001)
STARS_NOTE = "Against the baseline, by Wilcoxon's signed-rank test: * p ≤ 0.05, ** 0.01, *** 0.001."
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
    | {"±": r"$\pm$", "×": r"$\times$", "≤": r"$\leq$", "σ": r"$\sigma$", "ρ": r"$\rho$"}
    | {"\N{MINUS SIGN}": "$-$"}
)
Column = tuple[str, Callable[[Row], str]]


@dataclass(frozen=True)
class Table:
    """Plain text. The first `keys` columns say what a row is; the others are figures."""

    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    keys: int

    def as_markdown(self) -> str:
        """A heading, a pipe table and the note."""

        def line(cells: Sequence[str]) -> str:
            return f"| {' | '.join(map(_markdown, cells))} |"

        rule = ["---" if at < self.keys else "---:" for at in range(len(self.header))]
        lines = [line(self.header), line(rule), *map(line, self.rows)]
        return "\n".join([f"## {_markdown(self.title)}", "", *lines, "", _markdown(self.note), ""])

    def as_latex(self) -> str:
        """A float for the booktabs and adjustbox packages."""

        def line(cells: Sequence[str]) -> str:
            return " & ".join(map(_latex, cells)) + r" \\"

        alignment = "l" * self.keys + "r" * (len(self.header) - self.keys)
        lines = [
            r"\begin{table}\centering",
            rf"\caption{{{_latex(f'{self.title}. {self.note}')}}}",
            r"\begin{adjustbox}{max width=\linewidth, max totalheight=0.85\textheight}",
            rf"\begin{{tabular}}{{{alignment}}}\toprule",
            line(self.header) + r" \midrule",
            *map(line, self.rows),
            r"\bottomrule\end{tabular}\end{adjustbox}\end{table}",
        ]
        return "\n".join([*lines, ""])


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _latex(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def overview(title: str, rows: Sequence[Row]) -> Table:
    """The three scores side by side, as the paper has them."""

    def cell(row: Row, score: str) -> str:
        text, sd = _number(row.scores[score].mean, score), row.sds[score]
        text += "" if math.isnan(sd) else f" ± {_number(sd, score)}"
        return text + (_stars(row.differences[score].p) if row.differences else "")

    columns = [(name, lambda row, s=score: cell(row, s)) for score, name in SCORES.items()]
    notes = ["Means over the test cases."]
    if any(not math.isnan(row.sds["dice"]) for row in rows):
        notes.append("± is the SD between training sets or, with one set, between seeds.")
    notes += [STARS_NOTE] * any(row.differences for row in rows)
    return _table(title, " ".join(notes), rows, columns)


def details(title: str, rows: Sequence[Row], score: str) -> Table:
    """One score with its interval, and its difference from the baseline with both p-values."""

    def tested(cell: Callable[[Row], str]) -> Callable[[Row], str]:
        return lambda row: cell(row) if row.differences else ""

    columns: list[Column] = [
        ("Runs", lambda row: str(row.runs) if any(r.runs > 1 for r in rows) else ""),
        ("Cases", lambda row: str(row.cases)),
        (SCORES[score], lambda row: _interval(row.scores[score], score)),
        ("Difference", tested(lambda row: _interval(row.differences[score], score, "+"))),
        ("p", tested(lambda row: _p(row.differences[score].p))),
        ("Holm p", tested(lambda row: _p(row.differences[score].holm_p))),
    ]
    note = "In brackets are 95% confidence intervals."
    if count := sum(bool(row.differences) for row in rows):
        note += f" {STARS_NOTE} Holm's p corrects for the {count} test(s) of this table."
    return _table(title, note, rows, columns)


def _table(title: str, note: str, rows: Sequence[Row], figures: Sequence[Column]) -> Table:
    """Without the columns that would say nothing."""
    baselines = {row.baseline for row in rows if row.baseline}
    keys: list[Column] = [
        ("Trained on", lambda row: row.training),
        ("Test scans", lambda row: str(row.condition)),
        ("Label", lambda row: row.label),
        ("Model", lambda row: row.model),
        ("Baseline", lambda row: row.baseline if len(baselines) > 1 else ""),
    ]
    keys = [key for key in keys if {*map(key[1], rows)} - {"", "clean" * (key is keys[1])}]
    columns = [*keys, *(column for column in figures if any(map(column[1], rows)))]
    note += f" The baseline is {baselines.pop()}." if len(baselines) == 1 else ""
    cells = [[cell(row) for _, cell in columns] for row in rows]
    return Table(title, note, [name for name, _ in columns], cells, len(keys))


def _number(value: float, score: str, sign: str = "") -> str:
    text = "n/a" if math.isnan(value) else f"{value:{sign}.{2 if score == 'hd95' else 3}f}"
    return text.replace("-", "\N{MINUS SIGN}")


def _interval(found: Estimate, score: str, sign: str = "") -> str:
    mean, low, high = (_number(v, score, sign) for v in (found.mean, found.low, found.high))
    return mean if math.isnan(found.low) else f"{mean} ({low} to {high})"


def _stars(p: float) -> str:
    return "*" * sum(p <= level for level in _STARS)


def _p(p: float) -> str:
    return "n/a" if math.isnan(p) else ("<0.001" if p < 0.001 else f"{p:.3f}") + _stars(p)
