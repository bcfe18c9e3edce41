"""Where nnU-Net keeps a model's files, and what they tell of the scans that it was trained on."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from operator import mul
from pathlib import Path

from pydantic import BaseModel

from ibunet.datasets.folds import Folds
from ibunet.datasets.splits import find_splits, read_splits
from ibunet.errors import IbunetError, listed, naming
from ibunet.interop import nnunet_plans
from ibunet.models.card import compute_geometry_key
from ibunet.storage import parse_json
from ibunet.volumes.file_header import get_candidate_affines, is_axis_code
from ibunet.volumes.files import read_grid, stem, volume_files
from ibunet.volumes.geometry import axis_code

_FOLD = re.compile(r"fold_(\d+|all)")
_SAMPLED_MASKS = 100
_RAW = "nnUNet_raw"  # nnU-Net's environment variable, and its manual's name for the directory


def find_checkpoints(folder: Path, checkpoint: str) -> tuple[Path, list[Path]]:
    """The model's folder, and the checkpoints of the folds that nnU-Net would predict with."""
    if not folder.is_dir():
        raise IbunetError("There is no such folder.", "Check the path, and unzip.", file=folder)
    folder = folder.resolve()
    root = folder.parent if _FOLD.fullmatch(folder.name) else folder
    if not (root / nnunet_plans.NAME).is_file():
        below = [p.parent for at in ("*", "*/*") for p in root.glob(f"{at}/{nnunet_plans.NAME}")]
        if len(below) == 1:
            return find_checkpoints(below[0], checkpoint)
        if (root / "plans.pkl").exists():
            with naming(file=root):
                nnunet_plans.unreproducible("a model of nnU-Net v1")
        inside = listed(sorted(path.relative_to(root) for path in below))
        fix = f"Give one of {inside}." if below else "Give a model's folder in nnUNet_results."
        raise IbunetError(f"It has no {nnunet_plans.NAME}.", fix, file=root)
    found = [folder] if folder != root else [p for p in root.iterdir() if _FOLD.fullmatch(p.name)]
    numbered = [path for path in found if path.name != "fold_all"]
    folds = sorted(numbered, key=lambda path: int(path.name[5:])) or found
    name = f"checkpoint_{checkpoint.removeprefix('checkpoint_').removesuffix('.pth')}.pth"
    lacking = [fold.name for fold in folds if not (fold / name).is_file()]
    if lacking or not folds:
        raise IbunetError(
            f"There is no {name} in {listed(lacking) or 'any fold'}.",
            "Finish the training, choose another with --checkpoint, or give one fold's folder.",
            file=root,
        )
    return root, [fold / name for fold in folds]


def known_cases(root: Path, dataset: str, folds: Sequence[str]) -> tuple[tuple[str, ...], Folds]:
    """All known cases, and those that each fold held out: by its validation, else by the splits."""
    file = find_splits(root, root.parent.with_name(Path(dataset).name or root.parent.name))
    splits = {f"fold_{at}": split for at, split in enumerate(read_splits(file) if file else ())}
    validated = _validated(root)
    cases = {name for split in splits.values() for name in (*split.train, *split.val)}
    cases |= {stem(mask.name) for masks in validated.values() for mask in masks}
    held_out = []
    for fold in folds:
        planned = splits[fold].val if fold in splits else []
        names = [stem(mask.name) for mask in validated.get(fold, ())] or planned
        held_out.append(() if fold == "fold_all" else tuple(sorted(names)))
    return tuple(sorted(cases)), tuple(held_out)


class _Fingerprint(BaseModel):
    spacings: list[tuple[float, float, float]] = []
    shapes_after_crop: list[tuple[int, int, int]] = []


def read_geometry_keys(root: Path) -> tuple[str, ...]:
    """Return a key for each scan in the model's `dataset_fingerprint.json`, if it has one."""
    path = root / "dataset_fingerprint.json"
    fingerprint = parse_json(_Fingerprint, path) if path.is_file() else _Fingerprint()
    scans = zip(fingerprint.spacings, fingerprint.shapes_after_crop, strict=False)
    return tuple(sorted(compute_geometry_key(s, map(mul, s, shape)) for s, shape in scans))


def find_stored_axes(root: Path, dataset: str, orientation: str | None) -> tuple[str, ...]:
    """Return the training scans' axis codes, the commonest first.

    They are those of `orientation`, else of the validation masks, else of the raw dataset's masks.
    """
    if orientation is not None:
        codes = tuple(code.strip().upper() for code in orientation.split(","))
        if all(map(is_axis_code, codes)):
            return codes
        path = Path(orientation)
        files = [path] if path.is_file() else volume_files(path / "imagesTr") or volume_files(path)
        if not files:
            raise IbunetError(
                "orientation must be axis codes such as LPS, or a training scan or a directory of "
                f"them, got {orientation!r}."
            )
    else:
        raw = Path(os.environ.get(_RAW) or root.parent.parent.parent / _RAW)
        files = [mask for masks in _validated(root).values() for mask in masks]
        for name in filter(None, [Path(dataset).name, root.parent.name]):
            with suppress(OSError):
                files = files or volume_files(raw / name / "labelsTr")
    if not files:
        raise IbunetError(
            "nnU-Net takes a file's axes as they are stored, and no validation mask shows how the "
            "training scans were stored.",
            "Give their axis code, such as LPS, or a training scan, with --orientation.",
            file=root,
        )
    # nnU-Net reads through ITK, also where a header is ambiguous.
    sample = files[:: math.ceil(len(files) / _SAMPLED_MASKS)]
    counts = Counter(axis_code(get_candidate_affines(read_grid(file))[1]) for file in sample)
    return tuple(code for code, _ in counts.most_common())


def _validated(root: Path) -> dict[str, list[Path]]:
    """The masks that each fold wrote after its training."""
    return {at.parent.name: volume_files(at) for at in sorted(root.glob("fold_*/validation"))}
