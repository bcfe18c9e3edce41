"""3D Slicer's segmentations: label maps in layers, with each segment's name and colour."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from ibunet.errors import IbunetError, dims
from ibunet.volumes import itk
from ibunet.volumes.contents import as_mask
from ibunet.volumes.structures import Drawing, layer_structures, slicing
from ibunet.volumes.volume import (
    MAX_LABEL_VALUE,
    MAX_VOXELS,
    Array,
    Segment,
    Volume,
    check_size,
    exceeds_limits,
)

_ALGORITHM_TAG, _PROVENANCE_TAG = "Algorithm", "Provenance"


def _check_layers(shape: Sequence[int], layers: int) -> None:
    """Layers are not channels, and a cropped segmentation may be a single slice."""
    check_size([max(2, size) for size in shape])
    if exceeds_limits(shape, layers):
        found = f"{layers} layers of {dims(shape)} voxels are past the limit of {MAX_VOXELS:,}."
        raise IbunetError(found, "Keep fewer overlapping structures.")


def read(path: Path, orientation: str | None = None) -> Drawing | Volume:
    """The segments, or a plain volume if the file names none."""
    grid, layers, fields = itk.read_header(path, orientation, _check_layers)
    whole = cache(lambda: itk.read(path, orientation, _check_layers).channels)
    by_layer: dict[int, list[Segment]] = {}
    for index in takewhile(lambda at: f"Segment{at}_ID" in fields, count()):
        prefix = f"Segment{index}_"
        own = {key.removeprefix(prefix): v for key, v in fields.items() if key.startswith(prefix)}
        try:  # before Slicer 4.11, each segment had a layer of its own
            layer, value = int(own.get("Layer", index)), int(own.get("LabelValue", 1))
            red, green, blue = (round(255 * float(c)) for c in own.get("Color", "1 0 0").split())
            if not (0 <= layer < layers and 0 < value <= MAX_LABEL_VALUE):
                raise ValueError
            tags = dict(tag.partition(":")[::2] for tag in own.get("Tags", "").split("|"))
            segment = Segment(
                own.get("Name") or own["ID"],
                (value,),
                (red, green, blue),
                tags.get(_ALGORITHM_TAG, ""),
                tags.get(_PROVENANCE_TAG, ""),
            )
        except (ValueError, OverflowError):
            found = f"The layer, label value or colour of segment {index} is damaged."
            raise IbunetError(found, "Save it again from Slicer.") from None
        by_layer.setdefault(layer, []).append(segment)
    if not by_layer:
        return itk.read(path, orientation)

    def voxels(layer: int) -> Array:
        return as_mask(Volume(whole()[layer], grid.affine)).voxels

    structures = [
        structure
        for layer, segments in by_layer.items()
        for structure in layer_structures(segments, partial(voxels, layer), grid.affine)
    ]
    return Drawing(structures, [grid])


def write(mask: Volume, path: Path) -> None:
    """Segments share a layer unless they overlap."""
    taken: list[set[int]] = []
    fields = {"Segmentation_MasterRepresentation": "Binary labelmap"}
    layer_of = []
    for index, segment in enumerate(mask.segments):
        layer = next((at for at, used in enumerate(taken) if used.isdisjoint(segment.values)), None)
        if layer is None:
            layer = len(taken)
            taken.append(set())
        taken[layer].update(segment.values)
        layer_of.append(layer)
        tags = {_ALGORITHM_TAG: segment.algorithm, _PROVENANCE_TAG: segment.provenance}
        own = {
            "ID": f"Segment_{index + 1}",
            "Name": segment.name,
            "Color": " ".join(f"{part / 255:.6f}" for part in segment.shown_colour(index)),
            "LabelValue": segment.values[0],
            "Layer": layer,
            "Extent": " ".join(f"0 {size - 1}" for size in mask.shape),
            "Tags": "|".join(f"{key}:{value}" for key, value in tags.items() if value) + "|",
        }
        fields |= {f"Segment{index}_{key}": str(value) for key, value in own.items()}
    voxels = mask.voxels
    if len(taken) > 1:
        _check_layers(mask.shape, len(taken))
        voxels, slices = np.zeros((len(taken), *mask.shape), voxels.dtype, "F"), slicing(voxels)
        for segment, layer in zip(mask.segments, layer_of, strict=True):
            for index, plane in slices(segment):
                voxels[layer, :, :, index][plane[..., 0]] = segment.values[0]
    itk.write(Volume(voxels, mask.affine, mask.header), path, fields)
