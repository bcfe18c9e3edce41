"""Stacks of thick slices near 45 degrees between anatomical axes, such as cardiac short axes."""

import json

import numpy as np
import pytest
from helpers import oblique, raw_dataset, scene, stored_as, train_small
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import ibunet
from ibunet.recipes import PAPER
from ibunet.transforms.spatial import flip_axes
from ibunet.volumes.reference_frame import ReferenceFrame

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")
SPACING = (1.5, 1.5, 10)


def make_stack(azimuth, elevation=0, twist=0, spacing=SPACING):
    """The slice normal is `azimuth` degrees from R towards A, and `elevation` towards S."""
    rotation = Rotation.from_euler("ZYX", (azimuth, -elevation, twist), degrees=True).as_matrix()
    affine = np.eye(4)
    affine[:3, :3] = rotation[:, [1, 2, 0]] * spacing
    return affine


def write_stacks(root, affines, **options):
    return raw_dataset(
        root, [scene(seed) for seed in range(len(affines))], affines=affines, **options
    )


def predict_probabilities(model, affine):
    return model.predict_probabilities(ibunet.Volume(scene(9)[0], affine))[1].voxels


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("oblique")
    affines = [make_stack(azimuth, 25, 40) for azimuth in (36, 42, 48, 50)]
    train_small(write_stacks(root / "data", affines), root / "model")
    return root / "model"


def test_the_plan_keeps_the_slice_axis_coarse_and_has_its_mean_direction(model_directory):
    plan = ibunet.load(model_directory).plan
    assert (
        plan.spacing_mm == pytest.approx((10, 1.5, 1.5)) and plan.frame.slice_axis == plan.axes[0]
    )
    normal = make_stack(44, 25)[:3, 2] / 10
    assert plan.frame.get_direction(plan.axes[0]) == pytest.approx(normal, abs=0.01)


def test_a_header_on_either_side_of_45_degrees_gives_the_same_probabilities(model_directory):
    model = ibunet.load(model_directory, device="cpu")
    expected = predict_probabilities(model, make_stack(44, 25, 40))
    for angles in [(46, 25, 40), (70, 10, 55), (20, 50, 30), (44, 25, 75)]:
        assert np.array_equal(predict_probabilities(model, make_stack(*angles)), expected)


def test_a_format_1_plan_maps_thick_slices_to_its_coarse_axis(tmp_path):
    train_small(write_stacks(tmp_path / "data", [make_stack(40)] * 2), tmp_path / "model")
    card = json.loads((tmp_path / "model/model.json").read_text())
    del card["settings"]["plan"]["frame"], card["settings"]["plan"]["training_range"]
    (tmp_path / "model/model.json").write_text(json.dumps(card))
    model = ibunet.load(tmp_path / "model", device="cpu")
    expected = predict_probabilities(model, make_stack(44))
    for angles in [(46,), (58,), (52, 38)]:
        assert np.array_equal(predict_probabilities(model, make_stack(*angles)), expected)


@pytest.mark.parametrize("azimuth", [0, 15, 45, 90])
def test_a_stack_of_another_plane_keeps_its_anatomical_axes(azimuth):
    affine = make_stack(azimuth, 10)
    assert ReferenceFrame(slice_axis="S").orient(affine) == ReferenceFrame().orient(affine)


def test_a_minority_of_another_plane_does_not_tilt_the_frame():
    axial, sagittal = np.diag([*SPACING, 1]), make_stack(0)
    assert ReferenceFrame.fit([sagittal, axial, axial]) == ReferenceFrame(slice_axis="S")


angles = st.floats(-180, 180)


@given(angles, angles, angles, st.permutations(range(3)), st.tuples(*[st.booleans()] * 3))
def test_the_mapping_ignores_the_storage_order_and_never_mirrors(a, b, c, order, flips):
    frame, affine = ReferenceFrame.fit([make_stack(43, 20, 10)]), oblique(SPACING, (a + 0.3, b, c))
    voxels = np.arange(24).reshape(2, 3, 4)
    restored, restored_affine = stored_as(voxels, affine, order, flips)
    orientation = frame.orient(affine, "RAS")
    assert np.array_equal(
        orientation.view(voxels), frame.orient(restored_affine, "RAS").view(restored)
    )
    assert np.linalg.det(orientation.get_axis_vectors(affine)) > 0


def test_sides_and_flips_follow_the_oblique_axes(tmp_path):
    image, mask = scene(0)[0], np.zeros((16, 16, 16), np.uint8)
    mask[2:5, 6:10, 6:10], mask[11:14, 6:10, 6:10] = 1, 2
    affines = [make_stack(azimuth, spacing=(3, 3, 5)) for azimuth in (40, 42, 48, 49)]
    plan = ibunet.plan(raw_dataset(tmp_path, [(image, mask)] * 4, affines=affines))
    assert plan.one_sided == ("shell", "core")
    # Both horizontal axes are about 45 degrees from left-right.
    assert [plan.axes[axis] for axis in flip_axes(PAPER.warp, plan)] == ["S"]


def test_fine_tuning_keeps_the_mapping_of_the_source(model_directory, tmp_path):
    data = write_stacks(tmp_path / "data", [make_stack(azimuth, 25, 40) for azimuth in (55, 60)])
    source = ibunet.load(model_directory).plan
    tuned = ibunet.train(
        data, tmp_path / "tuned", from_model=model_directory, steps=1, device="cpu"
    )
    assert tuned.plan.orient(make_stack(57, 25, 40)) == source.orient(make_stack(44, 25, 40))
    assert tuned.plan.median_shape == (16, 16, 16)
