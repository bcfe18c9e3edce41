"""The commands that meet nnU-Net and ONNX."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import ibunet
from ibunet.cli.console import reporting, say
from ibunet.cli.options import ModelFolder, NewModel


def import_nnunet(
    folder: Annotated[Path, Argument(help="With plans.json and the folds, or one fold of it.")],
    out: NewModel,
    checkpoint: Annotated[str, Option(help="final, best or latest.")] = "final",
    any_trainer: Annotated[
        bool, Option("--any-trainer", help="Accept a custom trainer that keeps the plans' network.")
    ] = False,
    orientation: Annotated[
        str | None,
        Option(
            help="How its training scans were stored: an axis code such as LPS, or such a scan."
        ),
    ] = None,
) -> None:
    """Turn a trained nnU-Net v2 model into one of ours. Nothing in its files is executed."""
    with reporting():
        ibunet.import_nnunet(
            folder,
            out,
            checkpoint=checkpoint,
            any_trainer=any_trainer,
            orientation=orientation,
            device="cpu",
        )
        say(f"The model is in {out}.")


def nnunet_trainer() -> None:
    """Print the value of nnUNet_extTrainer with which nnU-Net finds nnUNetTrainerIB."""
    typer.echo(Path(ibunet.__file__).parent / "interop" / "trainers")


def export(
    model: ModelFolder,
    out: Annotated[Path, Option("--out", "-o", metavar="FILE", help="The .onnx file.")],
    fold: Annotated[int | None, Option(help="Only this fold, instead of their mean.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier, unedited export.")
    ] = False,
) -> None:
    """Write a model as ONNX, with its preprocessing in the metadata."""
    with reporting():
        say(f"Wrote {ibunet.export(model, out, fold=fold, overwrite=overwrite)}.")
