"""The commands that apply a model to scans, and convert them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ibunet
from ibunet.cli.console import reporting, say
from ibunet.cli.options import (
    AllowMismatch,
    Cases,
    Device,
    Devices,
    ModelFolder,
    Orientation,
    Series,
    Slurm,
    Structures,
    slurm_settings,
)


def predict(
    model: ModelFolder,
    inputs: Annotated[list[Path], Argument(help="Scans, folders of scans, or datasets.")],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The folder for the masks.")],
    cases: Cases = None,
    series: Series = None,
    file_format: Annotated[
        str | None, Option("--format", help="nifti, nrrd, seg or rtstruct, instead of the scan's.")
    ] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Write them too.")] = False,
    flips: Annotated[bool, Option(help="Average over the flips seen in training.")] = True,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Predict again, and replace earlier, unedited masks.")
    ] = False,
    device: Devices = "auto",
    slurm: Slurm = None,
    orientation: Orientation = None,
    allow_mismatch: AllowMismatch = False,
) -> None:
    """Write a mask for each scan, with volumes, confidence and flags. The same command resumes."""
    with reporting() as progress:
        masks = ibunet.predict(
            model,
            inputs,
            out,
            cases=cases,
            series=series,
            format=file_format,
            probabilities=probabilities,
            flips=flips,
            orientation=orientation,
            allow_mismatch=allow_mismatch,
            overwrite=overwrite,
            device=device,
            slurm=slurm_settings(slurm),
            progress=progress,
        )
        say(f"{len(masks)} mask(s) are in {out}.")


def explain(
    model: ModelFolder,
    scan: Annotated[list[Path], Argument(help="A scan, or a file for each of its channels.")],
    out: Annotated[Path, Option("--out", "-o", metavar="DIR", help="The folder for the pictures.")],
    against: Annotated[
        Path | None, Option(metavar="MODEL", help="Another model, to stand beside it.")
    ] = None,
    reference: Annotated[
        Path | None, Option(metavar="MASK", help="The scan's true mask, drawn dashed.")
    ] = None,
    label: Annotated[
        str | None, Option(help="The name or value of one label to explain, instead of all.")
    ] = None,
    file_format: Annotated[str, Option("--format", help="png, pdf or svg.")] = "png",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace earlier, unedited pictures.")
    ] = False,
    device: Device = "auto",
    orientation: Orientation = None,
    allow_mismatch: AllowMismatch = False,
) -> None:
    """Draw a model's kernel, responses, early features, attention and contours on a scan."""
    with reporting():
        pictures = ibunet.explain(
            model,
            scan,
            out,
            against=against,
            reference=reference,
            label=label,
            format=file_format,
            orientation=orientation,
            allow_mismatch=allow_mismatch,
            overwrite=overwrite,
            device=device,
        )
        say(f"Wrote {', '.join(path.name for path in pictures.values())} to {out}.")


def convert(
    source: Annotated[Path, Argument(metavar="INPUT", help="A scan, a DICOM series or a mask.")],
    out: Annotated[
        Path,
        Argument(
            metavar="OUTPUT",
            help="A .nii.gz, .nrrd, .mha, .seg.nrrd, .seg.dcm or .rtstruct.dcm file, or a new "
            "folder for a scan as DICOM.",
        ),
    ],
    like: Annotated[
        Path | None, Option(metavar="SERIES", help="A mask's scan, for its grid and its patient.")
    ] = None,
    structures: Structures = None,
    series: Annotated[
        str | None, Option(help="One of several series, by modality, number or description.")
    ] = None,
    file_format: Annotated[
        str | None, Option("--format", help="seg or rtstruct, if the ending does not say.")
    ] = None,
    modality: Annotated[
        str | None, Option(help="CT, MR or PET, for a scan as DICOM, if the detected one is wrong.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier, unedited output.")
    ] = False,
    orientation: Orientation = None,
    allow_missing_slices: Annotated[
        bool,
        Option("--allow-missing-slices", help="Read a DICOM series whose tags state more slices."),
    ] = False,
) -> None:
    """Convert a scan or a mask to another format. PET from DICOM becomes body-weight SUV."""
    with reporting():
        ibunet.convert(
            source,
            out,
            like=like,
            structures=structures,
            series=series,
            format=file_format,
            modality=modality,
            orientation=orientation,
            allow_missing_slices=allow_missing_slices,
            overwrite=overwrite,
        )
