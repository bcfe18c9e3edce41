import json

import numpy as np
import pytest
from helpers import CPU, raw_dataset, save, scene
from nnunetv2.experiment_planning import plan_and_preprocess_api as nnunet
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import (
    ExperimentPlanner,
)
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import ndimage

import ibunet
from ibunet.datasets.summary import CaseSummary
from ibunet.planning import topology
from ibunet.planning.plan import Plan
from ibunet.planning.planner import make_plan
from ibunet.transforms.preprocess import preprocess

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def digits(triples):
    return " ".join("".join(map(str, triple)) for triple in triples)


def like(survey, spacings, shapes):
    """The survey with cases of these sizes, which need not exist."""
    template = vars(survey.cases[0])
    cases = tuple(
        CaseSummary(**template | {"spacing_mm": spacing, "shape": shape, "cropped_shape": shape})
        for spacing, shape in zip(spacings, shapes, strict=True)
    )
    return type(survey)(**vars(survey) | {"cases": cases})


@pytest.fixture
def nnunet_raw(tmp_path, monkeypatch):
    for name in ("raw", "preprocessed", "results"):
        (tmp_path / name).mkdir()
        monkeypatch.setenv(f"nnUNet_{name}", str(tmp_path / name))
    return tmp_path / "raw" / "Dataset001_Test"


@pytest.mark.parametrize(
    ("spacing", "shape", "cases", "patch", "batch", "strides", "kernels"),
    [
        ((1, 1, 1), (36, 50, 35), 260, (40, 56, 40), 9, "222 " * 3, "333 " * 4),
        ((1, 0.77, 0.77), (482, 512, 512), 131, (128, 128, 128), 2, "222 " * 5, "333 " * 6),
        (
            *((3.6, 0.625, 0.625), (20, 320, 319), 32, (20, 320, 256), 2),
            *("122 122 222 222 122 122", "133 133" + " 333" * 5),
        ),
    ],
)
def test_known_plans(dataset, spacing, shape, cases, patch, batch, strides, kernels):
    plan = make_plan(like(ibunet.check(dataset), [spacing] * cases, [shape] * cases))
    assert (plan.spacing_mm, plan.patch_size, plan.batch_size) == (spacing, patch, batch)
    assert (digits(plan.strides[1:]), digits(plan.kernels)) == (strides.strip(), kernels.strip())


@pytest.mark.parametrize("seed", range(8))
def test_plans_equal_nnunets(nnunet_raw, seed):
    rng = np.random.default_rng(seed)
    survey = ibunet.check(raw_dataset(nnunet_raw, [scene(s) for s in range(5)]))
    typical = np.roll([rng.uniform(0.8, 6), *[rng.uniform(0.5, 1.2)] * 2], seed)
    spacings = (typical * rng.uniform(0.8, 1.2, (5, 1))).round(3)
    shapes = (rng.uniform(50, 330) * rng.uniform(0.6, 1.2, (5, 3)) / spacings).astype(int)
    plan = make_plan(like(survey, spacings.tolist(), shapes.tolist()))

    folder = nnunet_raw.parents[1] / "preprocessed" / nnunet_raw.name
    folder.mkdir()
    fingerprint = {
        "spacings": spacings.tolist(),
        "shapes_after_crop": shapes.tolist(),
        "median_relative_size_after_cropping": 1,
        "foreground_intensity_properties_per_channel": {},
    }
    (folder / "dataset_fingerprint.json").write_text(json.dumps(fingerprint))
    plans = ExperimentPlanner(1).plan_experiment()
    theirs = plans["configurations"]["3d_fullres"]
    network = theirs["architecture"]["arch_kwargs"]
    assert plan.axes == "".join("SAR"[axis] for axis in plans["transpose_forward"])
    assert plan.spacing_mm == pytest.approx(list(theirs["spacing"]))
    assert plan.patch_size == tuple(theirs["patch_size"])
    assert (plan.batch_size, plan.batch_dice) == (theirs["batch_size"], theirs["batch_dice"])
    assert digits(plan.strides) == digits(network["strides"])
    assert digits(plan.kernels) == digits(network["kernel_sizes"])
    assert plan.widths == tuple(network["features_per_stage"])


@pytest.mark.parametrize(
    ("channel", "slice_mm", "border"), [("CT", 1.3, 0), ("T2", 5, 0), ("T1", 1.3, 4)]
)
def test_preprocessing_equals_nnunets(nnunet_raw, channel, slice_mm, border):
    cases = [scene(seed, (22, 20, 16)) for seed in range(3)]
    cases = [(ndimage.gaussian_filter(image, 1), mask) for image, mask in cases]
    cases = [tuple(np.pad(array, border) for array in case) for case in cases]
    affines = [np.diag([1.0 * k, 1.1 * k, slice_mm * k, 1]) for k in (0.81, 1, 1.27)]
    raw_dataset(nnunet_raw, cases, channels=[channel], affines=affines)
    survey = ibunet.check(nnunet_raw)
    plan = make_plan(survey)
    assert plan.mask_normalization == bool(border)

    nnunet.extract_fingerprint_dataset(1, num_processes=1, verbose=False)
    manager = PlansManager(ExperimentPlanner(1).plan_experiment())
    for summary in survey.cases:
        case = summary.case
        theirs, their_codes, _ = DefaultPreprocessor(verbose=False).run_case(
            [str(case.images[0])],
            str(case.mask),
            manager,
            manager.get_configuration("3d_fullres"),
            str(nnunet_raw / "dataset.json"),
        )
        scan, mask = case.read()
        _, image, codes = preprocess(scan, plan, CPU, survey.labels.encode(mask))
        # nnU-Net clips each thick slice to its own range, and samples its CT statistics.
        assert np.abs(image.numpy() - theirs).max() < 0.02
        assert np.mean(codes != their_codes[0]) < 0.002


def test_the_plan_sees_only_the_listed_cases(tmp_path):
    raw_dataset(tmp_path, [scene(seed) for seed in range(3)], channels=["CT"])
    before = ibunet.plan(tmp_path, cases=["c0", "c1"])
    save(tmp_path / "imagesTr/c2_0000.nii.gz", scene(2)[0] * 3)
    assert ibunet.plan(tmp_path, cases=["c0", "c1"]) == before != ibunet.plan(tmp_path)


def test_tiny_scans_still_get_two_stages():
    assert len(topology.fit([1, 1, 1], [5, 6, 7], 2).strides) >= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"patch_size": [15, 16, 16]}, "multiple of the strides' 4×4×4"),
        ({"patch_size": [4, 4, 4]}, "single voxel"),
        ({"patch_size": [4096] * 3}, "at most"),
        ({"spacing_mm": [0, 1, 1]}, "spacing_mm.0"),
        ({"widths": [32, 64]}, "one entry per stage"),
        ({"kernels": [[2, 2, 2]] * 3}, "kernel sizes"),
        ({"patchsize": [16, 16, 16]}, "patchsize"),
        ({"format_version": 2}, "newer ibunet"),
    ],
)
def test_bad_edits_are_refused(dataset, tmp_path, change, message):
    plan = ibunet.plan(dataset)
    plan.write(tmp_path / "plan.json")
    assert Plan.read(tmp_path / "plan.json") == plan
    (tmp_path / "plan.json").write_text(json.dumps(plan.model_dump() | change))
    with pytest.raises(ibunet.IbunetError, match=message):
        Plan.read(tmp_path / "plan.json")
