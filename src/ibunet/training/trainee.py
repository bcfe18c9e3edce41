"""One network in training: how far it is, and the checkpoint from which it resumes."""

import logging
import statistics
from collections import deque

import torch
from torch import Tensor

from ibunet.errors import IbunetError, warn
from ibunet.models.card import Settings
from ibunet.models.folder import Member
from ibunet.models.tensors import read_tensors, write_tensors
from ibunet.reports.curve import draw_curve
from ibunet.training.step import Step

log = logging.getLogger(__name__)
_RECENT_STEPS = 20


class Trainee:
    """The run of one member of a model. `history` has what `Step` returned, a row per step.

    Networks that train side by side each count their share of the time.
    """

    def __init__(self, step: Step, member: Member, settings: Settings) -> None:
        self.step, self.member, self.settings = step, member, settings
        self.history: list[Tensor] = [torch.zeros(0, 4)]
        self.done, self.seconds = 0, 0.0
        self.paces: deque[float] = deque(maxlen=200)  # seconds per step, of the latest rounds
        if member.checkpoint.exists():
            fix = "Delete it to train this network from the start."
            rest = read_tensors(member.checkpoint, step.state(), fix)
            self.history, self.seconds = [rest["history"]], float(rest["seconds"])
            self.done = len(rest["history"])
            self.paces.append(self.seconds / self.done)
            log.info("Resuming at step %d.", self.done)

    @property
    def pace(self) -> float:
        """The seconds that a step takes."""
        return statistics.median(self.paces)

    @property
    def total(self) -> int:
        """The run's steps. A timed run estimates them anew as it goes, and so ends on time."""
        if self.settings.steps:
            return self.settings.steps
        left = (self.settings.seconds or 0) / self.settings.networks - self.seconds
        if left > 0 and not self.paces:  # a first guess, which only has to outlast the warm-up
            return self.done + max(self.done, 4 * self.settings.recipe.warmup_steps, 1)
        return self.done + (int(left / self.pace) if left > 0 else 0)

    @property
    def loss(self) -> float:
        """The mean of the latest steps."""
        return float(torch.cat(self.history[-_RECENT_STEPS:])[-_RECENT_STEPS:, 0].mean())

    def record(self, rows: Tensor, pace: float) -> None:
        """Add the results of some steps, if their losses are finite."""
        if not (finite := rows[:, 0].isfinite()).all():
            raise self._diverged(f"The loss at step {self.done + int(finite.int().argmin()) + 1}")
        self.history.append(rows)
        self.paces.append(pace)
        self.done, self.seconds = self.done + len(rows), self.seconds + pace * len(rows)

    def save(self) -> None:
        """Write the checkpoint."""
        history = self._require_finite_weights()
        extra = {"history": history, "seconds": torch.tensor(self.seconds, dtype=torch.float64)}
        write_tensors(self.member.checkpoint, self.step.state() | extra)
        draw_curve(history.numpy(), self.member.curve)

    def finish(self) -> None:
        """Replace the checkpoint by the weights."""
        history = self._require_finite_weights()
        draw_curve(history.numpy(), self.member.curve)
        write_tensors(self.member.weights, self.step.network.state_dict())
        self.member.checkpoint.unlink(missing_ok=True)
        if not history[-_RECENT_STEPS:, 2].any():
            warn(
                f"After {self.done} steps the network predicts only background on its training "
                "patches. Train for longer, and check that the masks fit the scans."
            )

    def _require_finite_weights(self) -> Tensor:
        """So that a bad state never replaces a good checkpoint. Returns the whole history."""
        if not all(tensor.isfinite().all() for tensor in self.step.state().values()):
            raise self._diverged(f"A weight at step {self.done}")
        self.history = [torch.cat(self.history)]
        return self.history[0]

    def _diverged(self, what: str) -> IbunetError:
        return IbunetError(
            f"{what} is not finite, so training stopped.",
            "Check the plan's normalization against the scans' intensities, and the recipe's "
            "learning rate.",
            file=self.member.folder,
        )
