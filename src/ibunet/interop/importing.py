"""From a folder that nnU-Net v2 trained to one of our models."""

import hashlib
import logging
from pathlib import Path

import torch

from ibunet import __version__
from ibunet.datasets.descriptor import read_declared
from ibunet.errors import listed, naming, warn
from ibunet.inference.model import Model, load
from ibunet.interop.nnunet_folder import (
    find_checkpoints,
    find_stored_axes,
    known_cases,
    read_geometry_keys,
)
from ibunet.interop.nnunet_plans import read_plan
from ibunet.interop.nnunet_weights import read_checkpoint, renamed
from ibunet.models import folder as folders
from ibunet.models.card import Imported, ModelCard, name_digest
from ibunet.models.tensors import write_tensors
from ibunet.networks.build import build
from ibunet.networks.settings import NetworkSettings
from ibunet.planning.plan import NnunetReading
from ibunet.storage import PathLike

log = logging.getLogger(__name__)


def import_nnunet(
    folder: PathLike,
    out: PathLike,
    *,
    checkpoint: str = "final",
    any_trainer: bool = False,
    orientation: PathLike | None = None,
    device: str = "auto",
) -> Model:
    """Turn a trained nnU-Net v2 model into a model folder. Nothing in its files is executed.

    Args:
        folder: The one with `plans.json` and the folds, or one fold of it.
        out: A new or empty folder.
        checkpoint: "final", "best" or "latest".
        any_trainer: Whether to accept a custom trainer, which must build the plans' own network.
        orientation: How the training scans were stored, if the model's folder does not show it:
            axis codes such as "LPS", joined by commas, or a training scan or a folder of them.
        device: That of the returned model.
    """
    out = Path(out)
    root, files = find_checkpoints(Path(folder), checkpoint)
    folders.require_usable(out)
    channels, labels, count = read_declared(root)
    saved = [read_checkpoint(file) for file in files]
    first = saved[0]
    plan, dataset = read_plan(root, first.configuration, channels)
    network = NetworkSettings.given(None, first.has_block)
    with torch.device("meta"):
        empty = build(plan, labels.outputs, network)
    states, digest = [], hashlib.sha256()
    for file, each in zip(files, saved, strict=True):
        with naming(file=file):
            states.append(renamed(each, empty))
            each.require_like(first, any_trainer)
        for tensor in states[-1].values():
            digest.update(tensor.contiguous().numpy().data)
    cases, held_out = known_cases(root, dataset, [file.parent.name for file in files])
    if plan.as_stored:
        codes = find_stored_axes(root, dataset, None if orientation is None else str(orientation))
        plan = plan.model_copy(update={"nnunet": NnunetReading(as_stored=True, stored_axes=codes)})
    if labels.has_partial_overlap:
        warn(
            "The model's regions overlap partly, and its masks are nnU-Net's, in which a later "
            "region hides an earlier one. Its probabilities, and a fine-tuned model, keep both."
        )
    has_all_cases = len(cases) >= (count or 1)
    settings = Imported(
        plan=plan,
        labels=labels,
        network=network,
        cases=cases,
        folds=held_out if len(files) > 1 or any(held_out) else (),
        trainer=first.trainer_name,
        all_cases=has_all_cases,
        checkpoints=tuple(file.relative_to(root).as_posix() for file in files),
        source=digest.hexdigest(),
        geometries=() if has_all_cases else read_geometry_keys(root),
    )
    seen = set(cases) - set.intersection(*map(set, held_out))
    card = ModelCard(
        settings=settings,
        flip_axes=first.inference_allowed_mirroring_axes or (),
        seen=tuple(sorted(map(name_digest, seen))),
        versions={"ibunet": __version__},
    )
    with folders.claim(out, card):
        if not (out / folders.CARD).exists():
            for member, state in zip(folders.members(out, settings), states, strict=True):
                write_tensors(member.weights, state)
            folders.finish(out)
    log.info("Imported %s.", listed(settings.checkpoints))
    return load(out, device=device)
