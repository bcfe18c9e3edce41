"""From a model, or two, and a scan to a folder of pictures."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ibunet.datasets.labels import Label
from ibunet.datasets.structures import selection_of
from ibunet.errors import IbunetError, listed, naming
from ibunet.explanations.probe import Insides, probe
from ibunet.inference.model import Model, Scan, load, open_scan
from ibunet.outputs import remove_output, require_writable
from ibunet.reports.kernel import draw_kernels
from ibunet.reports.maps import draw_attention, draw_features, draw_responses
from ibunet.reports.overlay import Segmentation, draw_overlay
from ibunet.reports.planes import Grid, View, ct_window, deepest_point
from ibunet.reports.sheet import FORMATS, save
from ibunet.storage import PathLike
from ibunet.volumes.contents import label_counts
from ibunet.volumes.files import names_structures
from ibunet.volumes.reading import read_mask
from ibunet.volumes.volume import Volume

log = logging.getLogger(__name__)
_PICTURES = ("kernel", "responses", "features", "attention", "contours")


def explain(
    model: PathLike | Model,
    scan: Scan,
    out: PathLike,
    *,
    against: PathLike | Model | None = None,
    reference: PathLike | None = None,
    label: str | int | None = None,
    format: str = "png",
    overwrite: bool = False,
    orientation: str | None = None,
    allow_mismatch: bool = False,
    device: str = "auto",
) -> dict[str, Path]:
    """Draw what a model does with a scan, and return the pictures' paths by name.

    Args:
        model: A model folder, or a loaded model.
        scan: A file, one file per channel, or a `Volume`.
        out: The folder for the pictures.
        against: Another model, to stand beside the first.
        reference: The file of the scan's true mask, with the first model's label values or names.
        label: The name or the value of the one label to explain. The default is all of them.
        format: "png", "pdf" or "svg".
        overwrite: Whether earlier, unedited pictures may be replaced.
        orientation: As for `check`.
        allow_mismatch: As for `predict`.
    """
    paths = _targets(Path(out), format, overwrite)
    given = [model] if against is None else [model, against]
    models = [each if isinstance(each, Model) else load(each, device=device) for each in given]
    titles, labels = _titles(given, models), [_chosen(each, label) for each in models]
    volume, file = open_scan(scan, orientation, stack_channels=models[0].plan.as_stored)
    truth = (
        None
        if reference is None
        else _reference(Path(reference), volume, models[0], labels[0], orientation)
    )
    with naming(file=file):
        masks = [
            Grid.of(each.predict(volume, allow_mismatch=allow_mismatch).voxels, volume)
            for each in models
        ]
    shown = [Segmentation(*parts) for parts in zip(titles, masks, labels, strict=True)]
    view = _view(volume, models[0], [truth, *shown] if truth else shown)
    insides = [probe(m, volume, view.at_mm, ls) for m, ls in zip(models, labels, strict=True)]

    figures = _draw_insides(view, titles, insides) | {"contours": draw_overlay(view, shown, truth)}
    for name, path in paths.items():
        if name in figures:
            save(figures[name], path)
        else:  # an earlier model's picture would pass for this one's
            remove_output(path)
    return {name: path for name, path in paths.items() if name in figures}


def _draw_insides(
    whole: View, titles: Sequence[str], insides: Sequence[Insides]
) -> dict[str, Figure]:
    ends = np.array([whole.bounds_mm, *(each.attention.bounds_mm for each in insides)])
    low, high = ends[..., 0].max(axis=0), ends[..., 1].min(axis=0)  # what all windows share
    window = replace(whole, bounds_mm=np.column_stack([low, high]))
    # The early maps answer most strongly to the padding around a window, so its rim is left out.
    rim = np.minimum((high - low) / 10, 3 * insides[0].features[1].voxel_mm)
    inner = replace(whole, bounds_mm=np.column_stack([low + rim, high - rim]))
    titled = list(zip(titles, insides, strict=True))
    features = [(title, each.features, bool(each.kernel)) for title, each in titled]
    figures = {
        "features": draw_features(inner, insides[0].across, features),
        "attention": draw_attention(window, [(title, each.attention) for title, each in titled]),
    }
    if kernels := [(title, each.kernel, each.across) for title, each in titled if each.kernel]:
        responses = [(title, each.response) for title, each in titled if each.response]
        figures |= {"kernel": draw_kernels(kernels), "responses": draw_responses(inner, responses)}
    else:
        log.info("Without the block there is no kernel and no response to draw.")
    return figures


def _targets(out: Path, format: str, overwrite: bool) -> dict[str, Path]:
    if format.lower() not in FORMATS:
        raise IbunetError(f"There is no format {format!r}.", f"Use {' or '.join(FORMATS)}.")
    paths = {name: out / f"{name}.{format.lower()}" for name in _PICTURES}
    require_writable(paths.values(), overwrite=overwrite)
    return paths


def _titles(given: Sequence[PathLike | Model], models: Sequence[Model]) -> list[str]:
    """Each model's network; and which model it is, where that does not tell two apart."""
    titles = [str(model.card.settings.network) for model in models]
    if len(set(titles)) == len(titles):
        return titles
    names = ["" if isinstance(each, Model) else Path(each).resolve().name for each in given]
    if not all(names) or names[0] == names[1]:
        names = ["First model", "Second model"]
    return [f"{name}\n{title}" for name, title in zip(names, titles, strict=True)]


def _chosen(model: Model, wanted: str | int | None) -> Sequence[Label]:
    labels, key = model.labels.labels, str(wanted).strip().casefold()
    if wanted is None:
        return labels
    found = [label for label in labels if label.name.casefold() == key]
    found += [label for label in labels if str(label.written) == key]
    if not found:
        names = listed((label.name for label in labels), most=20)
        raise IbunetError(f"A model has no label {wanted!r}.", f"Its labels are {names}.")
    return found[:1]


def _reference(
    path: Path, scan: Volume, model: Model, labels: Sequence[Label], orientation: str | None
) -> Segmentation:
    with naming(file=path):
        if names_structures(path):  # they may overlap where the model's labels do not
            mask = read_mask(path, scan, selection_of(model.labels, labels))
            own = {segment.name: segment.values for segment in mask.segments}
            labels = [label.model_copy(update={"values": own[label.name]}) for label in labels]
        else:
            mask = read_mask(path, scan, orientation=orientation)
            model.labels.require_alike(mask.segments)
            model.labels.require_known(label_counts(mask.voxels))
    return Segmentation("reference", Grid.of(mask.voxels, scan), labels)


def _view(scan: Volume, model: Model, masks: Sequence[Segmentation]) -> View:
    """The whole scan, cut through the labels of the first mask that has any."""
    image = Grid.of(scan.channels[0], scan)
    for each in masks:
        region = np.isin(each.mask.values, [v for label in each.labels for v in label.values])
        if region.any():
            break
    channel, window = model.plan.channels[0], None
    if channel.normalization == "ct":
        window = ct_window(channel.foreground.low, channel.foreground.high)
    return View(image, deepest_point(replace(image, values=region)), image.bounds_mm, window)
