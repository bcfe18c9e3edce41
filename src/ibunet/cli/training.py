"""The commands that lead to a model."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import ibunet
from ibunet.cli.console import leads, reporting, say
from ibunet.cli.options import (
    AllowMismatch,
    Cases,
    Dataset,
    Device,
    Devices,
    Json,
    Modality,
    NewModel,
    Orientation,
    Series,
    Slurm,
    Structures,
    SuvWindow,
    slurm_settings,
)
from ibunet.errors import IbunetError, raise_faults


def _block(text: str, *names: str, **options: Any) -> Any:
    return Option(*names, help=text, rich_help_panel="The on/off block", **options)


def _ratio(text: str) -> float:
    above, _, below = text.partition("/")
    if not float(below or 1):
        raise typer.BadParameter("It divides by zero.")
    return float(above) / float(below or 1)


def demo(
    out: Annotated[Path, Argument(help="A new folder for everything that the demo makes.")],
    steps: Annotated[int, Option(help="Training steps.")] = 150,
    device: Device = "auto",
) -> None:
    """Make phantom scans, then train, predict, score and draw overlays. Works offline."""
    from ibunet.cli.views import show_scores
    from ibunet.demos import tour

    with reporting() as progress:
        show_scores(tour.demo(out, steps=steps, device=device, progress=progress))
        say(f"See the pictures in {out / 'overlays'}, and the model in {out / 'model'}.")


def download(
    name: Annotated[str, Argument(help="hippocampus, prostate, spleen or heart.")],
    out: Annotated[
        Path, Option("--out", "-o", metavar="DIR", help="Where its folder goes.")
    ] = Path(),
) -> None:
    """Fetch a task of the Medical Segmentation Decathlon, and verify its checksum."""
    with reporting() as progress:
        say(f"The dataset is in {ibunet.download(name, out, progress=progress)}.")


def check(
    dataset: Dataset,
    cases: Cases = None,
    structures: Structures = None,
    series: Series = None,
    modality: Modality = None,
    key: Annotated[
        Path | None, Option(metavar="CSV", help="Write the files behind each case's pseudonym.")
    ] = None,
    orientation: Orientation = None,
    allow_mismatch: AllowMismatch = False,
) -> None:
    """Summarise a dataset and list all its faults."""
    from ibunet.cli.views import show_survey

    with reporting() as progress:
        survey = ibunet.check(
            dataset,
            cases=cases,
            structures=structures,
            series=series,
            modality=modality,
            orientation=orientation,
            allow_mismatch=allow_mismatch,
            progress=progress,
        )
        if key:
            survey.write_key(key)
        show_survey(survey)
        raise_faults(survey.faults)
        say("No faults.", "green")


def plan(
    dataset: Dataset,
    cases: Cases = None,
    structures: Structures = None,
    series: Series = None,
    modality: Modality = None,
    suv_window: SuvWindow = None,
    as_json: Json = False,
    orientation: Orientation = None,
    allow_mismatch: AllowMismatch = False,
) -> None:
    """Show the spacing, patch, batch and network that suit a dataset, and why."""
    from ibunet.cli.views import show_plan

    with reporting() as progress:
        planned = ibunet.plan(
            dataset,
            cases=cases,
            structures=structures,
            series=series,
            modality=modality,
            suv_window=suv_window,
            orientation=orientation,
            allow_mismatch=allow_mismatch,
            progress=progress,
        )
        if as_json:
            typer.echo(planned.as_json())
        else:
            show_plan(planned)


def train(
    dataset: Dataset,
    out: NewModel,
    cases: Cases = None,
    structures: Structures = None,
    series: Series = None,
    backbone: Annotated[
        str | None,
        Option(help="nnunet (default), unet, vnet, attention-unet, segresnet or transunet."),
    ] = None,
    ib: Annotated[bool | None, _block("Use the on/off block, as by default.")] = None,
    ib_size: Annotated[int | None, _block("Of the kernel: 3, 5 (default), 7 or 9.")] = None,
    ib_radius: Annotated[float | None, _block("Of the kernel's centre, in voxels.")] = None,
    ib_ratio: Annotated[
        float | None,
        _block(
            "Of the centre to the surround, such as 0.6 or 3/5.", parser=_ratio, metavar="RATIO"
        ),
    ] = None,
    ib_shape: Annotated[str | None, _block("spherical (default) or cylindrical.")] = None,
    ib_placement: Annotated[
        str | None,
        _block("second (default), encoder (every stage) or symmetric (also in the decoder)."),
    ] = None,
    ib_response: Annotated[str | None, _block("before-pooling (default) or after-pooling.")] = None,
    ib_learnable: Annotated[bool, _block("Let the kernel train.", "--ib-learnable")] = False,
    recipe: Annotated[str, Option(help="robust or paper.")] = "robust",
    steps: Annotated[int | None, Option(help="Steps per network, instead of the default.")] = None,
    time: Annotated[str | None, Option(help="Train for a time instead, such as 30m.")] = None,
    folds: Annotated[int | None, Option(help="Cross-validate, and predict as an ensemble.")] = None,
    unlabelled: Annotated[
        Path | None, Option(metavar="FOLDER", help="Further scans, to label and learn from.")
    ] = None,
    from_model: Annotated[
        Path | None, Option("--from", metavar="MODEL", help="Fine-tune this model.")
    ] = None,
    plan: Annotated[Path | None, Option(metavar="FILE", help="An edited JSON plan.")] = None,
    modality: Modality = None,
    suv_window: SuvWindow = None,
    seed: Annotated[int, Option(help="Of the weights, the patches and the folds.")] = 0,
    device: Devices = "auto",
    slurm: Slurm = None,
    cache: Annotated[
        Path | None, Option(metavar="DIR", help="Stream prepared scans from here.")
    ] = None,
    orientation: Orientation = None,
    allow_mismatch: AllowMismatch = False,
) -> None:
    """Train a model. The same command resumes a run that was stopped."""
    from ibunet.cli.views import show_model

    with reporting() as progress:
        asked = {
            "size": ib_size,
            "radius": ib_radius,
            "ratio": ib_ratio,
            "shape": ib_shape,
            "placement": ib_placement,
            "response": ib_response,
            "learnable": ib_learnable or None,
        }
        given = {name: value for name, value in asked.items() if value is not None}
        if given and ib is False:
            found = f"--ib-{next(iter(given))} sets the block, which --no-ib leaves out."
            raise IbunetError(found, "Give one of them.")
        model = ibunet.train(
            dataset,
            out,
            cases=cases,
            structures=structures,
            series=series,
            backbone=backbone,
            ib=ibunet.OnOff.model_validate(given) if given else ib,
            recipe=recipe,
            steps=steps,
            time=time,
            folds=folds,
            unlabelled=unlabelled,
            from_model=from_model,
            plan=plan,
            modality=modality,
            suv_window=suv_window,
            seed=seed,
            device=device,
            slurm=slurm_settings(slurm),
            cache=cache,
            orientation=orientation,
            allow_mismatch=allow_mismatch,
            progress=progress,
        )
        if leads():
            show_model(model.card, out)
