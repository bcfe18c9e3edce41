"""The files of a study's folder, and who may write to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from ibunet.comparisons.comparison import Comparison
from ibunet.comparisons.page import write_report
from ibunet.comparisons.tables import Table
from ibunet.comparisons.trials import grouped
from ibunet.errors import listed
from ibunet.networks.build import build
from ibunet.outputs import (
    RECORDS,
    keep_records_in,
    lock_directory,
    require_own,
    require_writable,
    set_aside,
    write_output,
)
from ibunet.recipes import RECIPES, Recipe
from ibunet.storage import Document
from ibunet.studies.design import Design
from ibunet.studies.grid import Run

RECORD, REPORT = "study.json", "report.html"
RESULTS = (REPORT, "scores.csv", "tables.md", "tables.tex")


class _Record(Document):
    """The recipes as the study first used them, so that later runs compare with earlier ones."""

    recipes: dict[str, Recipe]


def recipes(folder: Path) -> dict[str, Recipe]:
    """Those that the folder has pinned, and today's others. Refuses a folder of other files."""
    require_own(folder, [RECORD])
    pinned = _Record.read(folder / RECORD).recipes if (folder / RECORD).exists() else {}
    return RECIPES | pinned


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder for one study."""
    with lock_directory(folder):
        results = [folder / name for name in RESULTS]
        if not (folder / RECORDS).exists():  # format 1 has no records to show an edit
            for path in results:
                set_aside(path)
        keep_records_in(folder)
        require_writable(results, overwrite=True)
        _Record(recipes=recipes(folder)).write(folder / RECORD)
        yield


def describe_models(design: Design, runs: Sequence[Run]) -> Table:
    """What each model is. Plans, and so parameters and default steps, vary with the cases."""
    rows = []
    for name, own in grouped(runs, lambda run: run.model).items():
        each = [run.job.settings for run in own]
        (model,) = (model for model in design.models if model.name == name)
        with torch.device("meta"):
            network = build(each[0].plan, each[0].labels.outputs, each[0].network)
        notes = ["fine-tuned"] * bool(model.source) + ["self-trained"] * bool(model.unlabelled)
        notes += [f"{k} = {v}" for k, v in (model.recipe_changes | model.plan_changes).items()]
        rows.append(
            [
                name,
                str(each[0].network),
                "; ".join([model.recipe, *notes]),
                listed(sorted({settings.steps or 0 for settings in each})),
                f"{sum(parameter.numel() for parameter in network.parameters()):,}",
            ]
        )
    note = f"Seeds: {listed(design.seeds, 20)}. Parameters are those on the first training set. "
    note += f"Predictions are {'with' if design.flips else 'without'} flips."
    return Table("Models", note, ["Model", "Network", "Recipe", "Steps", "Parameters"], rows, 3)


def write_results(comparison: Comparison, folder: Path) -> None:
    """Replace the results. Without a single trial, an earlier study's are left as they are."""
    if not comparison.trials:
        return
    report, scores, markdown, latex = (folder / name for name in RESULTS)
    comparison.write_csv(scores)
    tables = [*comparison.tables, *filter(None, [comparison.group_table, comparison.facts])]
    preamble = "% Needs \\usepackage{booktabs,adjustbox}\n"
    for path, text in (
        (markdown, "\n".join(table.as_markdown() for table in tables)),
        (latex, "\n".join([preamble, *(table.as_latex() for table in tables)])),
    ):
        with write_output(path) as partial:
            partial.write_text(text, encoding="utf-8")
    write_report(comparison, report)
