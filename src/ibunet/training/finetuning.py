"""Starting from the weights of another model."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from scipy.special import bdtrc
from torch import nn

from ibunet.datasets.compatibility import require_channel_count
from ibunet.datasets.folds import Folds
from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.summary import CaseSummary
from ibunet.datasets.survey import Survey
from ibunet.errors import IbunetError, listed, naming, warn
from ibunet.inference.model import Model
from ibunet.models.card import SEEN_LETTERS, Imported, ModelCard, compute_geometry_key, name_digest
from ibunet.models.folder import SIGNATURES, Member, members, read_card
from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.networks.settings import NetworkSettings
from ibunet.planning.plan import ChannelPlan, Plan
from ibunet.planning.planner import make_plan
from ibunet.training.data import prepared_shape
from ibunet.volumes.signature import ScanSignature, find_copies, read_signatures

_CPU = torch.device("cpu")
_OTHER_SCALE = 3
_MAX_CHANCE = 0.01


@dataclass(frozen=True)
class Source:
    """A model to start from. `digest` is of its weights."""

    folder: Path
    card: ModelCard
    members: Sequence[Member]
    digest: str
    signatures: Sequence[ScanSignature]

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read a finished model, and refuse it if its weights are damaged."""
        card, digest = read_card(folder), hashlib.sha256()
        found = members(folder, card.settings)
        for member in found:
            Model(card, [member], _CPU)
            digest.update(member.weights.read_bytes())
        return cls(folder, card, found, digest.hexdigest(), read_signatures(folder / SIGNATURES))

    def plan_for(self, survey: Survey) -> Plan:
        """The model's grid and network, which its weights were made for, on these cases."""
        old, own = self.card.settings.plan.anatomical(survey.usual_axes), make_plan(survey)
        with naming(file=self.folder):
            require_channel_count(len(own.channels), [channel.name for channel in old.channels])
        frame = old.reference_frame.refit([summary.axis_vectors for summary in survey.cases])
        old, spacing_mm = old.model_copy(update={"frame": frame}), own.spacing_mm
        shapes = [prepared_shape(summary, old) for summary in survey.cases]
        if min(old.spacing_mm) > _OTHER_SCALE * min(spacing_mm):
            warn(
                f"{self.folder} works at {min(old.spacing_mm):.3g} mm, and so loses detail of "
                f"these scans, which have {min(spacing_mm):.3g} mm."
            )
        names = {label.name for label in survey.labels.labels}
        changes = {
            "channels": tuple(map(_channel, own.channels, old.channels)),
            "mask_normalization": own.mask_normalization,
            "one_sided": tuple(name for name in old.one_sided if name in names),
            "median_shape": tuple(np.ceil(np.median(shapes, axis=0)).astype(int).tolist()),
            "reasons": {},
        }
        return old.model_copy(update=changes)

    def require_fit(self, plan: Plan, network: NetworkSettings) -> None:
        """Refuse a plan or a network in which the weights would have no place."""
        old = self.card.settings
        fixed = ["strides", "kernels", "widths", *([] if old.plan.nnunet else ["axes", "mirrored"])]
        fixed += ["patch_size"] * (network.backbone == "transunet")
        changed = [name for name in fixed if getattr(plan, name) != getattr(old.plan, name)]
        if network != old.network:
            found, fix = f"This model is {old.network}, not {network}.", "Leave the network to it."
        elif changed:
            found, fix = f"The plan changes this model's {listed(changed)}.", "Keep them."
        else:
            return
        raise IbunetError(found, fix, file=self.folder)

    def require_unseen(self, cases: Iterable[CaseSummary], role: str) -> None:
        """Refuse to score cases on which the weights were trained."""
        seen, cases, count = set(self.card.seen), list(cases), len(self.signatures)
        pairs = (
            find_copies([*self.signatures, *(s.signature for s in cases)], count) if count else ()
        )
        copies = {j - count for i, j in pairs if i < count}
        copies |= self._find_same_geometries(cases)
        known = [
            summary.case.name
            for index, summary in enumerate(cases)
            if index in copies
            or seen & {summary.scan_digest[:SEEN_LETTERS], name_digest(summary.case.given_name)}
        ]
        if known:
            raise IbunetError(
                f"This model was trained on the scans of {listed(known)}, which {role}.",
                "Leave those cases out, or start from another model. An imported model knows its "
                "scans by name, or else by its dataset_fingerprint.json. If these scans are "
                "others, rename them, or import the model without that file.",
                file=self.folder,
            )

    def _find_same_geometries(self, cases: Sequence[CaseSummary]) -> set[int]:
        """Return the indices of cases with a training scan's geometry, unless chance explains it.

        Repeats among the training scans show how often another scan of their protocol would match.
        """
        settings = self.card.settings
        counts = Counter(settings.geometries if isinstance(settings, Imported) else ())
        keys = [compute_geometry_key(s.profile.spacing_mm, s.profile.extent_mm) for s in cases]
        chance = (sum(count for count in counts.values() if count > 1) + 1) / (counts.total() + 2)
        indices = {index for index, key in enumerate(keys) if key in counts}
        # Scans that share a geometry, as those of one patient may, are one piece of evidence.
        match_count, key_count = len(counts.keys() & set(keys)), len(set(keys))
        is_significant = bdtrc(match_count - 1, key_count, chance) < _MAX_CHANCE
        return indices if is_significant else set()

    def warn_of_unknown_cases(self) -> None:
        """Where `require_unseen` cannot know."""
        if isinstance(self.card.settings, Imported) and not self.card.settings.all_cases:
            warn(
                f"{self.folder} does not know all cases that nnU-Net trained it on. If any of them "
                "is scored now, the scores are too high."
            )

    def require_held_out(self, cases: Sequence[CaseSummary], folds: Folds) -> None:
        """Refuse folds that validate on cases which their starting network has seen."""
        imported = isinstance(self.card.settings, Imported)
        if folds:
            self.warn_of_unknown_cases()
        # Only nnU-Net's folds are sure to have seen a held-out scan in no other way.
        suspects = {
            name
            for index, fold in enumerate(folds)
            for name in fold
            if not (imported and name in self._member(index).held_out)
        }
        scored = (summary for summary in cases if summary.case.name in suspects)
        self.require_unseen(scored, "would be scored as held out")

    def hand_on(self, index: int, network: EncoderDecoder, labels: LabelScheme) -> None:
        """Fill the network of fold `index`."""
        inherit(network, labels, self.card, self._member(index))

    def _member(self, index: int) -> Member:
        return self.members[index % len(self.members)]


def _channel(new: ChannelPlan, old: ChannelPlan) -> ChannelPlan:
    """Normalised as the weights know it, unless a CT's old window would clip the new labels."""
    middle, sd, window = new.foreground.mean, new.foreground.std, old.foreground
    clipped = old.normalization == "ct" and not window.low + sd <= middle <= window.high - sd
    guessed = old.intensities is None  # as the modality of an imported model is
    if clipped or (new.modality != old.modality and not (guessed and new.name == old.name)):
        return new
    return new.model_copy(update={"normalization": old.normalization, "foreground": window})


@torch.no_grad()
def inherit(network: EncoderDecoder, labels: LabelScheme, card: ModelCard, member: Member) -> None:
    """Copy a member's weights. In the heads, only outputs of the same name are copied."""
    (old,) = Model(card, [member], _CPU).networks
    before = _outputs(card.settings.labels)
    rows = [(at, before.index(key)) for at, key in enumerate(_outputs(labels)) if key in before]
    for new_head, old_head in zip(
        network.head_convolutions(), old.head_convolutions(), strict=True
    ):
        for name, fresh in new_head.named_parameters():
            mixed = fresh.to(_CPU, copy=True)
            for target, source in rows:
                mixed[target] = old_head.get_parameter(name)[source]
            setattr(old_head, name, nn.Parameter(mixed))
    network.load_state_dict(old.state_dict())


def _outputs(labels: LabelScheme) -> list[tuple[bool, str | None]]:
    """What each output means. A region's logit is not that of a softmax."""
    names = [None] * (not labels.regions) + [label.name for label in labels.labels]
    return [(labels.regions, name) for name in names]
