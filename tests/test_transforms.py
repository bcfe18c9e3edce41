from typing import get_args

import numpy as np
import pytest
import torch
from helpers import CPU, make_step, narrow, raw_dataset, save, scene
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import ndimage
from torch.nn import functional as F

import ibunet
from ibunet.recipes import PAPER, RECIPES, ROBUST, Effect, EffectKind
from ibunet.transforms.draws import Draws
from ibunet.transforms.intensity import Shader, gaussian_blur
from ibunet.transforms.preprocess import OUTSIDE
from ibunet.transforms.resample import resize_codes, resize_image
from ibunet.transforms.spatial import Scans, Warper, flip_axes, sample

shapes = st.tuples(*[st.integers(2, 14)] * 3)


@pytest.fixture(scope="module")
def plan(dataset):
    return ibunet.plan(dataset)


def seeded(seed=0):
    draws = Draws(CPU)
    draws.seed(seed)
    return draws


def shade(plan, x, *effects):
    shader = Shader(ROBUST.model_copy(update={"effects": effects}), plan, seeded())
    return shader(x, torch.zeros_like(x[:, 0]))


@given(shapes, shapes)
@example((150, 4, 70), (65, 131, 200))  # several bands
def test_resizing_is_scipys_cubic_spline(source, target):
    image = np.random.default_rng(0).random(source, np.float32)
    zoomed = ndimage.zoom(image, np.divide(target, source), order=3, mode="nearest", grid_mode=True)
    resized = resize_image(torch.from_numpy(image)[None], target, None)[0]
    assert np.allclose(resized, zoomed.clip(image.min(), image.max()), atol=1e-4)


@given(shapes, shapes)
def test_resized_codes_have_the_largest_share(source, target):
    codes = np.random.default_rng(0).integers(0, 3, source).astype(np.int16)
    one_hot = F.one_hot(torch.from_numpy(codes).long()).movedim(-1, 0)[None].float()
    shares = F.interpolate(one_hot, target, mode="trilinear")[0].numpy()
    chosen = np.take_along_axis(shares, resize_codes(codes, target, None)[None], 0)[0]
    assert np.count_nonzero(chosen < shares.max(0) - 1e-5) <= 2  # labels saved from vanishing


def test_a_tiny_label_survives_shrinking():
    codes = np.zeros((30, 30, 30), np.int16)
    codes[20, 9, 3:6] = 2
    assert np.argwhere(resize_codes(codes, (10, 10, 10), None) == 2).tolist() == [[6, 3, 1]]


@given(shapes)
def test_sampling_equals_grid_sample(shape):
    generator = torch.Generator().manual_seed(0)
    image = torch.rand(2, *shape, generator=generator)
    codes = torch.randint(0, 3, shape, generator=generator, dtype=torch.int16)
    size = torch.tensor(shape).view(1, 3, 1, 1, 1)
    points = torch.rand(1, 3, 4, 5, 6, generator=generator) * (size + 3) - 2
    flat = F.pad(image.flatten(1), (1, 0)), F.pad(codes.flatten(), (1, 0), value=OUTSIDE)
    scans = Scans(*flat, torch.tensor([1]), torch.zeros(1, 3).long(), torch.tensor([shape]))
    images, sampled = sample(scans, points)

    grid = ((2 * points + 1) / size - 1).flip(1).movedim(1, -1)
    torch.testing.assert_close(images, F.grid_sample(image[None], grid, align_corners=False))
    shares = F.grid_sample(
        F.one_hot(codes.long(), 3).movedim(-1, 0)[None].float(), grid, align_corners=False
    )
    assert torch.equal(
        sampled.long(), torch.cat([1 - shares.sum(1, True), shares], 1).argmax(1) - 1
    )


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("spacing", [(1, 1, 1), (2.5, 1, 1), (5, 1, 1)])
def test_patches_stay_within_their_stated_reach(plan, recipe, spacing):
    plan = narrow(plan, spacing_mm=spacing, patch_size=(8, 28, 12))
    warper = Warper(recipe.warp, plan, CPU)
    pose = warper.draw(seeded(), torch.zeros(200, 3))
    assert (
        (warper.grid(pose) - pose.centre[..., None, None, None]).abs().amax((2, 3, 4))
        <= warper.reach(pose) + 1e-4
    ).all()
    assert (warper.reach(pose) <= torch.tensor(warper.farthest)).all()


def test_rotation_is_rigid_in_millimetres(plan):
    spacing = torch.tensor([2.5, 1, 1])
    warp = ROBUST.warp.model_copy(update={"scale_probability": 0})
    pose = Warper(warp, narrow(plan, spacing_mm=(2.5, 1, 1)), CPU).draw(
        seeded(), torch.zeros(50, 3)
    )
    in_mm = spacing[:, None] * pose.matrix / spacing
    torch.testing.assert_close(in_mm @ in_mm.mT, torch.eye(3).expand(50, 3, 3))
    assert in_mm[:, 0, 1].abs().max() > 0.1


def test_thick_slices_are_never_tilted(plan):
    warper = Warper(ROBUST.warp, narrow(plan, spacing_mm=(5, 1, 1)), CPU)
    slices = warper.grid(warper.draw(seeded(), torch.full((50, 3), 7.5)))[:, 0]
    moves = slices - torch.arange(16.0).view(1, 16, 1, 1)
    assert torch.equal(moves, moves[:, :1, :1, :1].expand_as(moves))
    assert moves.unique().tolist() == [-2, -1, 0, 1, 2]


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
@pytest.mark.parametrize("patch", [(16, 16, 16), (4, 16, 16)])
def test_left_and_right_never_swap(tmp_path, recipe, patch):
    image, mask = scene(0, (16, 16, patch[0]))
    mask[:] = 0
    mask[3:8], mask[8:13] = 1, 2
    save(tmp_path / "a.nii", image), save(tmp_path / "a_mask.nii", mask)
    shape = {"patch_size": patch, "batch_size": 16}

    def swaps(**changes):
        step = make_step(tmp_path, recipe, **shape, **changes)
        codes = torch.cat([step.patches(number)[1] for number in range(6)])
        x = torch.arange(16.0)
        left, right = (
            ((codes == c) * x).sum((1, 2, 3)) / (codes == c).sum((1, 2, 3)) for c in (1, 2)
        )
        return int((left > right).sum())

    assert swaps() == 0
    assert swaps(one_sided=()) > 20


def test_flips_by_recipe(plan):
    sided = narrow(plan, one_sided=("a",), axes="RSA")
    found = [flip_axes(recipe.warp, p) for recipe in (ROBUST, PAPER) for p in (plan, sided)]
    assert found == [(2,), (), (0, 1, 2), (1, 2)]


@pytest.mark.parametrize("kind", get_args(EffectKind))
def test_each_effect_fires_at_its_rate_and_stays_finite(plan, kind):
    x = seeded(1).normal(200, 1, 8, 8, 8)
    x[0] = 0
    y = shade(plan, x, Effect(kind=kind, probability=0.3, low=0.5, high=0.8))
    assert y.isfinite().all()
    assert 40 < (y != x).flatten(1).any(1).sum() < 80


def test_blur_is_scipys():
    x, sigmas = seeded().normal(1, 1, 12, 13, 14), (0.5, 1.0, 1.8)
    blurred = gaussian_blur(x, [torch.full((1, 1, 1, 1), sigma) for sigma in sigmas])
    assert np.allclose(
        blurred[0, 0], ndimage.gaussian_filter(x[0, 0], sigmas, mode="mirror"), atol=1e-3
    )


def test_low_resolution_is_down_then_up(plan):
    x = seeded().normal(1, 1, 10, 20, 10)
    y = shade(plan, x, Effect(kind="low_resolution", probability=1, low=0.7, high=0.7))
    small = F.interpolate(x, (7, 14, 7), mode="nearest-exact")
    torch.testing.assert_close(
        y, F.interpolate(small, x.shape[2:], mode="trilinear"), atol=1e-4, rtol=0
    )


def test_gin_touches_only_mr_and_keeps_its_moments(tmp_path):
    plan = ibunet.plan(raw_dataset(tmp_path, [scene(0)], channels=("CT", "T2", "PET")))
    x = seeded(1).normal(4, 3, 8, 8, 8)
    y = shade(plan, x, ROBUST.effects[0].model_copy(update={"probability": 1}))
    assert (y != x).any(0).flatten(1).any(1).tolist() == [False, True, False]
    torch.testing.assert_close(torch.std_mean(y, (2, 3, 4)), torch.std_mean(x, (2, 3, 4)))
