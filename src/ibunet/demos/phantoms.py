"""Synthetic MR-like scans whose masks are exact."""

import json
from pathlib import Path

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from ibunet.outputs import write_output
from ibunet.volumes.files import write_stored
from ibunet.volumes.volume import Array, Volume

_SPACING_MM = 2.0


def phantom(seed: int, *, other_scanner: bool = False) -> tuple[Volume, Volume]:
    """A textured body with an organ (1) that holds a lesion (2), and two bright decoys.

    The other scanner has thicker slices, other contrast and units, more noise, and stores its
    axes the other way round.
    """
    rng = np.random.default_rng(seed)
    spacing = np.array(
        [_SPACING_MM, _SPACING_MM, 1.5 * _SPACING_MM if other_scanner else _SPACING_MM]
    )
    shape = np.round(rng.uniform(58, 64, 3) / spacing).astype(int)
    points = (np.moveaxis(np.indices(shape.tolist()), 0, -1) - (shape - 1) / 2) * spacing

    def texture(sigma: float) -> Array:
        field = ndimage.gaussian_filter(rng.normal(size=shape), sigma / spacing)
        return field / field.std()

    def blob(centre: Array, radii: Array) -> Array:
        local = (points - centre) @ Rotation.from_quat(rng.normal(size=4)).as_matrix()
        return np.linalg.norm(local / radii, axis=-1) + 0.06 * texture(5) < 1

    centre = rng.uniform(-5, 5, 3)
    organ = blob(centre, rng.uniform(13, 19, 3))
    lesion = organ & blob(centre + rng.uniform(-5, 5, 3), rng.uniform(6, 9, 3))
    decoys = blob(np.array([20, -14, 8]), np.full(3, 5)) | blob(
        np.array([-20, 14, -8]), np.full(3, 5)
    )
    body = blob(np.zeros(3), np.full(3, 33))
    tissue = np.select([lesion, organ, decoys, body], [1.0, 0.62, 1.0, 0.3], 0.05)
    image = ndimage.gaussian_filter(tissue, 0.6) * np.exp(0.06 * texture(4) + 0.08 * texture(25))
    image = image**0.7 if other_scanner else image
    image = np.abs(image + rng.normal(0, 0.06 if other_scanner else 0.04, shape))
    image *= 3000 if other_scanner else 400
    affine = np.diag([*(spacing * ([-1, -1, 1] if other_scanner else 1)), 1])
    mask = organ.astype(np.uint8) + lesion
    return Volume(image.astype(np.float32), affine), Volume(mask, affine)


def write_phantoms(root: Path, seeds: range, *, other_scanner: bool = False) -> None:
    """Write a dataset in nnU-Net's raw layout."""
    for seed in seeds:
        scan, mask = phantom(seed, other_scanner=other_scanner)
        name = f"phantom_{seed:02}"
        write_stored(scan, root / "imagesTr" / f"{name}_0000.nii.gz", open_output=write_output)
        write_stored(mask, root / "labelsTr" / f"{name}.nii.gz", open_output=write_output)
    descriptor = {
        "channel_names": {"0": "MR"},
        "labels": {"background": 0, "organ": 1, "lesion": 2},
        "numTraining": len(seeds),
        "file_ending": ".nii.gz",
    }
    with write_output(root / "dataset.json") as partial:
        partial.write_text(json.dumps(descriptor, indent=2) + "\n", encoding="utf-8")
