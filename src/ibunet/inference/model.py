"""A trained model, ready to segment scans."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ibunet import __version__, devices
from ibunet.datasets.summary import compute_digests
from ibunet.errors import File, IbunetError, naming, warn
from ibunet.inference.agreement import Agreement
from ibunet.inference.components import postprocess
from ibunet.inference.export import export
from ibunet.inference.results import Prediction, measure_volumes
from ibunet.inference.suitability import check_scan, find_label_flags
from ibunet.inference.windows import Windows
from ibunet.models.card import SEEN_LETTERS, ModelCard, name_digest
from ibunet.models.folder import SIGNATURES, Member, members, read_card
from ibunet.models.tensors import read_tensors
from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.networks.build import build
from ibunet.storage import PathLike
from ibunet.transforms.preprocess import preprocess
from ibunet.volumes.contents import as_scan
from ibunet.volumes.files import located
from ibunet.volumes.provenance import ALGORITHM_NAME, add_provenance
from ibunet.volumes.reading import read_scan
from ibunet.volumes.series import Series
from ibunet.volumes.signature import ScanSignature, find_copies, read_signatures
from ibunet.volumes.volume import Array, Volume

Scan = PathLike | Sequence[PathLike] | Volume  # a file, one file per channel, or the voxels
Zeros = Callable[[tuple[int, ...], type], Array]
_HOST_LOGIT_BYTES = 2**31
_HOST_BATCH_VOXELS = 5 * 2**17  # enough to repay transforming the weights
_CARD_BATCH_VOXELS = 2**23  # enough that a card never waits for the host


def load(model: PathLike, *, device: str = "auto") -> "Model":
    """Open a model folder. `device` is "auto", "cpu", "mps", "cuda" or "cuda:N"."""
    card, signatures = read_card(Path(model)), read_signatures(Path(model) / SIGNATURES)
    return Model(card, members(Path(model), card.settings), devices.pick_device(device), signatures)


def open_scan(
    scan: Scan, orientation: str | None = None, *, stack_channels: bool = False
) -> tuple[Volume, File | None]:
    """A scan's checked voxels, and the file that names it. The options are `read_scan`'s."""
    if isinstance(scan, Volume):
        return as_scan(scan), None
    files = [scan] if isinstance(scan, str | os.PathLike) else scan
    if not isinstance(files, Sequence) or not files:
        raise IbunetError(
            f"A {type(scan).__name__} is not a scan.",
            "Give a path, a list of paths, or ibunet.Volume(voxels, affine).",
        )
    sources = [located(f if isinstance(f, Series) else Path(f), mask=False) for f in files]
    return read_scan(sources, orientation, stack_channels=stack_channels), sources[0]


class Model:
    """One network, or the folds of a cross-validation, whose logits are averaged.

    Attributes:
        card: What `model.json` holds. `plan` and `labels` are its parts of those names.
        networks: The `torch.nn.Module` of each fold, in `eval()` mode.
        signatures: Of the training scans, by which copies of them are recognised.
    """

    def __init__(
        self,
        card: ModelCard,
        chosen: Sequence[Member],
        device: torch.device,
        signatures: Sequence[ScanSignature] = (),
    ) -> None:
        self.card, self.device, self.signatures = card, device, signatures
        self.plan, self.labels = card.settings.plan, card.settings.labels
        self.networks = [self._read_network(member) for member in chosen]

    def predict(
        self,
        scan: Scan,
        *,
        flips: bool = True,
        orientation: str | None = None,
        allow_mismatch: bool = False,
    ) -> Volume:
        """The scan's mask, on its own grid, with the label values of the training masks.

        Args:
            scan: A file, one file per channel, or a `Volume`.
            flips: Whether to average over the flips that the model was trained with.
            orientation: As for `check`.
            allow_mismatch: Whether to segment a scan of another modality, unit, sequence, spacing
                or field of view than the training scans.
        """
        opened = open_scan(scan, orientation, stack_channels=self.plan.as_stored)
        return self.segment(*opened, flips=flips, allow_mismatch=allow_mismatch).mask

    def assess(
        self,
        scan: Scan,
        *,
        flips: bool = True,
        orientation: str | None = None,
        allow_mismatch: bool = False,
    ) -> Prediction:
        """The `mask`, its `confidence` and `flags`, `volumes_ml` and `label_confidence`."""
        opened = open_scan(scan, orientation, stack_channels=self.plan.as_stored)
        return self.segment(*opened, flips=flips, allow_mismatch=allow_mismatch, assess=True)

    def predict_probabilities(
        self,
        scan: Scan,
        *,
        flips: bool = True,
        orientation: str | None = None,
        allow_mismatch: bool = False,
        zeros: Zeros = np.zeros,
    ) -> tuple[Volume, Volume]:
        """The mask, and float32 probabilities of shape (outputs, I, J, K) before postprocessing.

        The outputs are the background and then `labels.labels`, or the regions alone. `zeros`
        allocates them from a shape and a dtype; give one that maps a file if they exceed memory.
        """
        opened = open_scan(scan, orientation, stack_channels=self.plan.as_stored)
        found = self.segment(*opened, flips=flips, allow_mismatch=allow_mismatch, zeros=zeros)
        assert found.probabilities is not None
        return found.mask, found.probabilities

    def _read_network(self, member: Member) -> EncoderDecoder:
        network = build(self.plan, self.labels.outputs, self.card.settings.network)
        fix = "Copy the whole model folder again."
        read_tensors(member.weights, network.state_dict(), fix)
        return devices.place(network, self.device).eval()

    def segment(
        self,
        scan: Volume,
        file: File | None,
        *,
        flips: bool,
        allow_mismatch: bool,
        zeros: Zeros | None = None,
        assess: bool = False,
        case_name: str = "",
    ) -> Prediction:
        """Of what `open_scan` gave: with `zeros` the probabilities too, with `assess` the rest.

        `case_name` identifies a training case of an imported model, which knows only their names.
        """
        agreement = Agreement(self.labels.outputs, self.labels.regions, self.device)
        with naming(file=file), ThreadPoolExecutor(1) as pool:
            scan_flags = check_scan(scan, self.card, allow_mismatch=allow_mismatch)
            identity = pool.submit(self._identify_scan, scan, case_name)
            probabilities = None
            if zeros:  # in the order of a NIfTI file
                stored = zeros((self.labels.outputs, *scan.shape[::-1]), np.float32)
                probabilities = stored.transpose(0, 3, 2, 1)
            voxels = self._infer(scan, flips, agreement if assess else None, probabilities)
        if not voxels.any():
            warn(f"{file or 'This scan'}: the model predicts only background.")
        voxels = postprocess(voxels, self.card.decoding_labels, self.card.postprocessing)
        algorithm = f"{ALGORITHM_NAME} {__version__}"
        segments = tuple(
            replace(s, colour=self.card.colours.get(s.name), algorithm=algorithm)
            for s in self.labels.segments()
        )
        scan_digest, is_training_case = identity.result()
        mask = Volume(voxels, scan.affine, scan.header, segments)
        mask = add_provenance(mask, is_training_case=is_training_case)
        shares = None if probabilities is None else Volume(probabilities, scan.affine, scan.header)
        if not assess:
            return Prediction(mask, shares, scan_digest)
        volumes = measure_volumes(mask)
        agreed = zip(volumes, agreement.by_label(), strict=True)
        confidences = {name: value * bool(volumes[name]) for name, value in agreed}
        label_flags = find_label_flags(voxels, volumes, self.card)
        return Prediction(mask, shares, scan_digest, volumes, confidences, scan_flags, label_flags)

    def _identify_scan(self, scan: Volume, case_name: str) -> tuple[str, bool]:
        """Return the scan's digest, and whether the model was trained on it or on a copy."""
        digest = compute_digests(scan)[0]
        is_seen = not {digest[:SEEN_LETTERS], name_digest(case_name)}.isdisjoint(self.card.seen)
        if self.signatures and not is_seen:
            signatures = [*self.signatures, ScanSignature.from_scan(scan)]
            is_seen = bool(find_copies(signatures, len(self.signatures)))
        return digest, is_seen

    def _infer(
        self, scan: Volume, flips: bool, agreement: Agreement | None, probabilities: Array | None
    ) -> Array:
        """Return the label values before postprocessing, and fill the optional accumulators."""
        with devices.working_on(self.device), torch.inference_mode():
            framing, image, _ = preprocess(scan, self.plan, self.device)
            batch_size, budget_bytes = self._room()
            windows = Windows(
                [partial(self._logits, network) for network in self.networks],
                image,
                outputs=self.labels.outputs,
                patch_size=self.plan.patch_size,
                flip_axes=self.card.flip_axes if flips else (),
                batch_size=batch_size,
                agreement=agreement,
                as_nnunet=self.plan.nnunet is not None,
            )
            return export(
                windows,
                framing,
                self.card.decoding_labels,
                shape=scan.shape,
                budget_bytes=budget_bytes,
                probabilities=probabilities,
            )

    def _logits(self, network: EncoderDecoder, patches: Tensor) -> Tensor:
        patches = patches.contiguous(memory_format=devices.memory_format(self.device))
        if self.plan.nnunet:  # as nnU-Net computes; bfloat16 would move the contours
            precision = self.device.type == "cuda", torch.float16
        else:
            precision = devices.has_bfloat16(self.device), torch.bfloat16
        with devices.mixed_precision(self.device, *precision):
            return network(patches)

    def _room(self) -> tuple[int, int]:
        """How many windows to run at once, and how many bytes of logits to hold."""
        voxels = math.prod(self.plan.patch_size)
        if self.device.type != "cuda":
            return max(1, _HOST_BATCH_VOXELS // voxels), _HOST_LOGIT_BYTES
        share = devices.free_bytes(self.device) // 4
        window_bytes = voxels * 4 * (6 * self.plan.widths[0] + 3 * self.labels.outputs)
        return max(1, min(share // window_bytes, _CARD_BATCH_VOXELS // voxels)), share
