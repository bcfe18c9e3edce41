"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Dataset = Annotated[Path, Argument(help="A dataset folder, or a CSV table of cases.")]
ModelFolder = Annotated[Path, Argument(help="A model folder.")]
NewModel = Annotated[Path, Option("--out", "-o", metavar="MODEL", help="The model folder.")]
Cases = Annotated[Path | None, Option(metavar="LIST", help="A text file of case names.")]
Device = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
Devices = Annotated[
    str,
    Option(
        "--device", help="auto, cpu, mps, cuda or cuda:N. To spread the work: cuda:0,cuda:1 or all."
    ),
]
Slurm = Annotated[
    list[str] | None,
    Option(
        metavar="KEY=VALUE",
        help="Work in Slurm jobs, with this option of sbatch or jobs=N. Repeat for more.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
References = Annotated[Path, Argument(help="A folder of masks, a dataset, or one mask.")]
Tolerance = Annotated[float, Option("--tolerance", help="Of surface Dice, in mm.")]
Modality = Annotated[
    str | None, Option(help="CT, MR or PET for each channel, if the detected one is wrong.")
]
Structures = Annotated[
    list[str] | None,
    Option(
        "--structure",
        metavar="NAME[=ALIASES]",
        help="A label among the masks' named structures, such as GTV=gtv_1,GTVp. Repeat for more.",
    ),
]
Series = Annotated[
    str | None,
    Option(help="The DICOM series of each channel, by modality, number or description: CT,PET."),
]
Orientation = Annotated[
    str | None,
    Option(
        help="For ambiguous headers: qform or sform where they disagree, or the axis code of files "
        "that state none, such as LPS."
    ),
]
AllowMismatch = Annotated[
    bool,
    Option("--allow-mismatch", help="Accept scans of another modality, unit, channel or scale."),
]
SuvWindow = Annotated[
    float | None, Option(metavar="MAX", help="Clip PET to an SUV from 0 to MAX, such as 5 or 10.")
]


def slurm_settings(options: list[str] | None) -> dict[str, str] | None:
    """As the Python API takes them."""
    return dict(option.partition("=")[::2] for option in options) if options else None
