"""The commands that score and compare."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ibunet
from ibunet.cli.console import reporting, say
from ibunet.cli.options import (
    Cases,
    Devices,
    Json,
    Orientation,
    References,
    Slurm,
    Structures,
    Tolerance,
    slurm_settings,
)
from ibunet.errors import IbunetError


def evaluate(
    predictions: Annotated[Path, Argument(help="A folder of predicted masks, or one mask.")],
    references: References,
    cases: Cases = None,
    structures: Structures = None,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="CSV", help="Write every score.")
    ] = None,
    tolerance_mm: Tolerance = 1.0,
    as_json: Json = False,
    report: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML report with the worst cases.")
    ] = None,
    orientation: Orientation = None,
) -> None:
    """Score masks: Dice, surface Dice, HD95 and Hausdorff distance, per case and label."""
    from ibunet.cli.views import show_scores

    with reporting() as progress:
        scores = ibunet.evaluate(
            predictions,
            references,
            cases=cases,
            structures=structures,
            tolerance_mm=tolerance_mm,
            report=report,
            orientation=orientation,
            progress=progress,
        )
        if as_json:
            typer.echo(json.dumps(scores.as_dict(), indent=2))
        else:
            show_scores(scores)
        if out:
            scores.write_csv(out)


def compare(
    predictions: Annotated[
        list[Path], Argument(help="Folders of masks. The others are tested against the first.")
    ],
    references: References,
    cases: Cases = None,
    structures: Structures = None,
    report: Annotated[
        Path, Option("--report", "-o", metavar="FILE", help="The HTML report.")
    ] = Path("comparison.html"),
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write every score.")] = None,
    tolerance_mm: Tolerance = 1.0,
    orientation: Orientation = None,
) -> None:
    """Compare masks from any tools on the same cases, with intervals and paired tests."""
    from ibunet.cli.views import show_tables

    with reporting() as progress:
        if len(predictions) < 2:
            fix = "Give two folders of masks and then the references, or use evaluate --report."
            raise IbunetError("There is only one prediction to compare.", fix)
        comparison = ibunet.compare(
            predictions,
            references,
            cases=cases,
            structures=structures,
            tolerance_mm=tolerance_mm,
            report=report,
            orientation=orientation,
            progress=progress,
        )
        show_tables(filter(None, [*comparison.tables[:2], comparison.group_table]))
        if csv:
            comparison.write_csv(csv)
        say(f"The report is {report}.")


def study(
    file: Annotated[Path | None, Argument(help="A study file, in TOML.")] = None,
    out: Annotated[
        Path | None, Option("--out", "-o", metavar="DIR", help="The study's folder.")
    ] = None,
    example: Annotated[
        str | None, Option(metavar="NAME", help="Print a ready study file; 'list' names them.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only check, and list the runs and their time.")
    ] = False,
    steps: Annotated[int | None, Option(help="For every model, instead of the file's.")] = None,
    device: Devices = "auto",
    slurm: Slurm = None,
) -> None:
    """Train and test a grid of models, and report. The same command resumes and extends."""
    from ibunet.cli.views import show_example, show_runs, show_tables

    with reporting() as progress:
        if example is not None and file is None:
            show_example(example)
        elif file is None or example is not None:
            raise IbunetError("Give either a study file or --example NAME.")
        elif dry_run:
            show_runs(ibunet.plan_study(file, out, steps=steps, device=device, progress=progress))
        elif out is None:
            raise IbunetError("The study has no folder.", "Give one with -o, or use --dry-run.")
        else:
            comparison = ibunet.study(
                file,
                out,
                steps=steps,
                device=device,
                slurm=slurm_settings(slurm),
                progress=progress,
            )
            show_tables(filter(None, [comparison.tables[0], comparison.group_table]))
            say(f"The report is {out / 'report.html'}; the scores and tables lie beside it.")
