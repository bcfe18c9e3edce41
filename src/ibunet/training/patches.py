"""The augmented patches of each step."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ibunet import devices
from ibunet.models.card import Settings
from ibunet.training.feeds import Feed
from ibunet.training.graphs import Graph
from ibunet.training.team import Team
from ibunet.transforms.draws import Draws
from ibunet.transforms.intensity import Shader
from ibunet.transforms.spatial import Warper, sample


class Patches:
    """From a step's number to its images and their codes, which the seed decides."""

    def __init__(
        self, settings: Settings, feed: Feed, device: torch.device, seed: int, team: Team
    ) -> None:
        self.feed, self.device, self.seed = feed, device, seed
        self.warper = Warper(settings.recipe.warp, settings.plan, device)
        draws = Draws(device, team.share(settings.plan.batch_size))
        self.shader = Shader(settings.recipe, settings.plan, draws)
        self.graph: Graph | None = None

    def __call__(self, step: int) -> Sequence[Tensor]:
        if self.graph is None:
            self._stage(step)
            return self._augment()
        if self.coming != step:
            self._begin(self.graph, step)
        torch.cuda.current_stream().wait_stream(self.graph.stream)
        batch = [tensor.clone() for tensor in self.graph.results]
        self._begin(self.graph, step + 1)
        return batch

    def capture(self) -> None:
        """From now on, make each step's patches on the card while the step before it learns."""
        self._stage(0)
        self.coming: int | None = None
        self.graph = Graph(self._augment, sources=(*self.feed.device_draws, self.shader.draws))

    def _begin(self, graph: Graph, step: int) -> None:
        graph.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(graph.stream):
            self._stage(step)
            graph()
        self.coming = step

    def _stage(self, step: int) -> None:
        """The host's part."""
        self.feed.stage(self.seed, step)
        self.shader.draws.seed(self.seed, step, 1)

    def _augment(self) -> tuple[Tensor, Tensor]:
        scans, pose = self.feed.batch()
        images, codes = sample(scans, self.warper.grid(pose))
        images = self.shader(images, codes)
        return images.contiguous(memory_format=devices.memory_format(self.device)), codes
