"""Started by torchrun: each process holds the team's gradients to those of a lone process."""

import sys
from pathlib import Path

import torch
from helpers import CPU, settings_for

import ibunet
from ibunet.progress import quiet
from ibunet.recipes import PAPER, ROBUST
from ibunet.training.data import TrainingData
from ibunet.training.step import Step
from ibunet.training.team import ALONE, join

plain, regions, cache = map(Path, sys.argv[1:])
team, _ = join("cpu")
assert team.size == 2
ibunet.devices.has_bfloat16 = lambda _: False

for dataset, recipe, batch_size, batch_dice, folder in [
    (plain, ROBUST, 2, True, None),
    (plain, PAPER, 5, False, cache),
    (regions, ROBUST, 3, True, cache),
]:
    effects = tuple(effect.model_copy(update={"probability": 0.7}) for effect in recipe.effects)
    unclipped = recipe.model_copy(update={"effects": effects, "max_gradient_norm": 1e9})
    survey = ibunet.check(dataset)
    settings = settings_for(survey, unclipped, batch_size=batch_size, batch_dice=batch_dice)
    steps = []
    for each in (team, ALONE):
        data = TrainingData(
            survey.cases, settings, CPU, cache=folder, spill=None, progress=quiet, team=each
        )
        steps.append(Step(settings, data.feed(()), CPU, 0, each))
    for number in range(3):
        torch.testing.assert_close(*(step(number, 0.0) for step in steps), rtol=1e-4, atol=1e-5)
        shared, alone = (
            torch.cat([weight.grad.flatten() for weight in step.network.parameters()])
            for step in steps
        )
        assert len(steps[0].patches(number)[0]) < batch_size
        assert (shared - alone).norm() < 1e-3 * alone.norm(), (shared - alone).norm() / alone.norm()
print(f"rank {team.rank} agrees")
