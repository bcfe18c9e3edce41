"""Deciding where the prepared cases are kept."""

import logging
import math
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

import torch

from ibunet.datasets.cases import Case, each_case
from ibunet.datasets.summary import CaseSummary
from ibunet.devices import free_bytes
from ibunet.errors import naming, raise_faults
from ibunet.models.card import Settings
from ibunet.planning.plan import Plan
from ibunet.progress import OnProgress
from ibunet.training.cache import PreprocessingCache
from ibunet.training.feeds import Feed, Resident, ResidentFeed, StreamedFeed
from ibunet.training.prepared import prepare
from ibunet.training.room import step_bytes
from ibunet.training.team import ALONE, Team

log = logging.getLogger(__name__)


def prepared_shape(summary: CaseSummary, plan: Plan) -> tuple[int, ...]:
    """A case's shape on the network's grid; refused if that is past the limits."""
    with naming(case=summary.case.name, file=summary.case.images[0]):
        orientation = plan.orient(summary.axis_vectors)
        return plan.resampled_shape(
            orientation.permute(summary.cropped_shape), orientation.permute(summary.spacing_mm)
        )


class TrainingData:
    """The prepared cases of a run, from which each network gets a feed.

    They go through the folder `cache` if one is given, else through `spill` if they do not fit.
    """

    def __init__(
        self,
        summaries: Sequence[CaseSummary],
        settings: Settings,
        device: torch.device,
        *,
        cache: Path | None,
        spill: Path | None,
        progress: OnProgress,
        team: Team = ALONE,
    ) -> None:
        self.settings, self.device, self.team = settings, device, team
        self.summaries = {summary.case.name: summary for summary in summaries}
        plan, labels = settings.plan, settings.labels
        voxels = sum(math.prod(prepared_shape(summary, plan)) for summary in summaries)
        size = voxels * (4 * len(plan.channels) + 2)
        on_device = free_bytes(device) - step_bytes(plan)
        room = min(max(on_device / 2, 2**26), free_bytes(torch.device("cpu")) / 4 / team.size)
        folder = cache or (spill if team.most(size > room) else None)
        self.cache = PreprocessingCache(folder, plan, labels, summaries) if folder else None
        cases = [summary.case for summary in summaries]
        if store := self.cache:
            log.info("Streaming %.1f GB of prepared scans from %s.", size / 1e9, store.directory)

            fill = partial(each_case, self._fill, cases, "Preparing", progress)
            raise_faults(team.once(fill)[1])
            if team.rank:  # the cache may be on each node's own disk
                raise_faults(fill()[1])
            store.evict_unused()
        else:
            work = partial(prepare, plan=plan, labels=labels, device=device)
            prepared, faults = each_case(work, cases, "Preparing", progress)
            raise_faults(faults)
            self.resident = Resident(prepared, device)
        team.most(0)  # waits here, where waiting has no time limit

    def _fill(self, case: Case) -> None:
        assert self.cache
        self.cache.fill(self.summaries[case.name], self.device)

    def feed(self, held_out: Collection[str]) -> Feed:
        """A feed of all cases but those held out. At least about half of its draws are labelled."""
        used = [
            (at, s) for at, (name, s) in enumerate(self.summaries.items()) if name not in held_out
        ]
        if self.settings.unlabelled:
            true = [(at, s) for at, s in used if s.case.name in self.settings.cases]
            used += true * (round(len(used) / len(true)) - 2)
        if self.cache:
            openers = [partial(self.cache.open, summary) for _, summary in used]
            return StreamedFeed(self.settings, openers, self.device, self.team)
        return ResidentFeed(self.settings, self.resident, [at for at, _ in used], self.team)
