"""nnU-Net's `splits_final.json`."""

import os
from pathlib import Path

from pydantic import BaseModel, RootModel

from ibunet.storage import parse_json

NAME = "splits_final.json"
_PREPROCESSED = "nnUNet_preprocessed"  # nnU-Net's variable, and what its manual calls the folder


class Split(BaseModel):
    """One fold's cases."""

    train: list[str]
    val: list[str]


def find_splits(folder: Path, dataset: Path) -> Path | None:
    """The file in `folder`, or else the one that nnU-Net keeps for a raw or a results `dataset`."""
    root = os.environ.get(_PREPROCESSED) or dataset.parent.parent / _PREPROCESSED
    files = folder / NAME, Path(root, dataset.name, NAME)
    # Unlike `Path.is_file`, this passes over a folder that we may not enter.
    return next((file for file in files if os.path.isfile(file)), None)  # noqa: PTH113


def read_splits(path: Path) -> list[Split]:
    """The folds, from nnU-Net's fold 0 on."""
    return parse_json(RootModel[list[Split]], path).root
