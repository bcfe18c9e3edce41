"""One training step, from drawing patches to updating weights, for every device."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ibunet import devices
from ibunet.errors import first_line
from ibunet.models.card import Settings
from ibunet.networks.build import build
from ibunet.training.feeds import Feed
from ibunet.training.graphs import Graph
from ibunet.training.loss import Loss
from ibunet.training.optimizers import make_optimizers
from ibunet.training.patches import Patches
from ibunet.training.team import ALONE, Team

log = logging.getLogger(__name__)


class Step:
    """A network with its data, loss and optimiser.

    What a step does depends only on `state()`, the seed and the step's number. Nothing in it
    reads a value back to the host, so on CUDA it is captured as graphs.
    """

    def __init__(
        self, settings: Settings, feed: Feed, device: torch.device, seed: int, team: Team = ALONE
    ) -> None:
        plan, recipe = settings.plan, settings.recipe
        self.device, self.recipe, self.team = device, recipe, team
        network = build(plan, settings.labels.outputs, settings.network)
        network.initialise(torch.Generator().manual_seed(seed))
        if recipe.start_as_background:
            network.favour_background(settings.labels.regions)
        self.network = devices.place(network, device)
        self._shared = team.synchronised(self.network)
        gather = partial(team.gathered, batch_size=plan.batch_size)
        self.loss = Loss(settings.labels, plan.batch_dice, gather).to(device)
        self.patches = Patches(settings, feed, device, seed, team)
        self.bfloat16 = devices.has_bfloat16(device)
        self._compiled: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
        self.graph: Graph | None = None

        self.optimizers = make_optimizers(self.network, recipe, device, self.bfloat16)
        self._create_optimizer_state()

    @property
    def stream(self) -> torch.cuda.Stream | None:
        """On which it can take its steps beside other networks."""
        return self.graph.stream if self.graph else None

    def state(self) -> dict[str, Tensor]:
        """The live tensors of the network and the optimiser. Writing to them restores a run."""
        state = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        for name, parameter in self.network.named_parameters():
            for optimizer in self.optimizers:
                own = optimizer.state.get(parameter, {})
                state |= {f"{key}.{name}": tensor for key, tensor in own.items()}
        return state

    def __call__(self, step: int, rate: float) -> Tensor:
        """Take step number `step`. Returns its loss and then its overlap, on the device."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"].fill_(rate * group["share"])
        return torch.cat([*(self.graph or self._learn)(*self.patches(step))])

    def accelerate(self, *, compiled: bool) -> None:
        """Compile, if asked and possible, and on CUDA capture the graphs. The state is kept.

        A team does neither: DDP reads values on the host, and one member's failure would hang all.
        """
        if self.team.size > 1 or not (compiled or self.device.type == "cuda"):
            return
        saved = {name: tensor.to("cpu", copy=True) for name, tensor in self.state().items()}
        if compiled:
            self._compiled = torch.compile(self.forward, dynamic=False)
            try:
                self(0, 0.0)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # no C++ compiler, no Triton, or a card too old for it
                log.info("Running uncompiled: %s", first_line(error))
                self._compiled = None
        if self.device.type == "cuda":
            try:
                self.patches.capture()
                self.graph = Graph(self._learn, self.patches(0))
            except RuntimeError as error:  # a graph needs a little more memory, and a recent driver
                log.info("Running without a CUDA graph: %s", first_line(error))
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])

    def forward(self, images: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the overlap; the part that is compiled."""
        with devices.mixed_precision(self.device, self.bfloat16):
            logits = self._shared(images)
        return self.loss(logits, codes)

    def _learn(self, images: Tensor, codes: Tensor) -> Sequence[Tensor]:
        self.network.zero_grad()
        loss, overlap = (self._compiled or self.forward)(images, codes)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), self.recipe.max_gradient_norm)
        for optimizer in self.optimizers:
            optimizer.step()
        return loss.detach()[None], overlap

    def _create_optimizer_state(self) -> None:
        """By a step at rate zero, so that a checkpoint can be copied into it."""
        for parameter in self.network.parameters():
            parameter.grad = torch.zeros_like(parameter)
        for optimizer in self.optimizers:
            optimizer.step()
            for state in optimizer.state.values():
                for tensor in state.values():
                    tensor.zero_()
