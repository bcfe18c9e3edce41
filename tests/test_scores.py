import csv
import json
import math
import shutil

import numpy as np
import pytest
import torch
from helpers import PUBLIC, needs_public_data, oblique, raw_dataset, save, scene, stored_as
from hypothesis import given
from hypothesis import strategies as st
from monai import metrics
from scipy import ndimage

from ibunet import IbunetError, evaluate, read_volume
from ibunet.datasets.labels import LabelScheme
from ibunet.metrics.results import score_case

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def cube(*starts, size=4, value=1):
    mask = np.zeros((12, 12, 12), np.uint8)
    mask[tuple(slice(start, start + size) for start in starts)] = value
    return mask


def scored(root, cases, affine=None, **options):
    for name, (predicted, reference) in cases.items():
        save(root / "predicted" / f"{name}.nii.gz", predicted, affine)
        save(root / "truth" / f"{name}.nii.gz", reference, affine)
    return evaluate(root / "predicted", root / "truth", **options)


def assert_equals_monai(predicted, reference, spacing, tolerance):
    labels = LabelScheme.of_values(np.intersect1d(predicted, reference)[1:].tolist())
    predicted, reference = (m * np.isin(m, labels.values) for m in (predicted, reference))
    ours = score_case(predicted, reference, labels, np.array(spacing), tolerance)
    assert ours
    for name, scores in ours.items():
        pair = [torch.from_numpy(mask == int(name))[None, None] for mask in (predicted, reference)]
        common = {"include_background": True, "spacing": list(spacing)}
        expected = [
            metrics.compute_dice(*pair),
            metrics.compute_surface_dice(*pair, [tolerance], **common),
            metrics.compute_hausdorff_distance(*pair, percentile=95, **common),
            metrics.compute_hausdorff_distance(*pair, **common),
        ]
        found = [scores.dice, scores.surface_dice, scores.hd95, scores.hd]
        assert found == pytest.approx([float(value) for value in expected], abs=1e-4)


@given(
    st.integers(0, 999), st.tuples(*[st.sampled_from([0.5, 0.78125, 1.0, 3.3])] * 3), st.booleans()
)
def test_scores_equal_monais(seed, spacing, transposed):
    rng = np.random.default_rng(seed)
    fields = ndimage.gaussian_filter(rng.normal(size=(2, 14, 17, 12)), (0, 1.5, 1.5, 1.5))
    pair = [np.digitize(field / field.std(), [0.2, 1]) for field in (fields[0], fields.sum(0))]
    assert_equals_monai(*(m.T if transposed else m for m in pair), spacing, rng.choice([1.0, 2.0]))


@needs_public_data
def test_real_masks_equal_monais():
    pair = [read_volume(PUBLIC / f"abdomen/example_{name}.nii.gz") for name in ("seg_fast", "seg")]
    assert_equals_monai(pair[0].voxels, pair[1].voxels, pair[1].spacing_mm.tolist(), 3.0)


def test_hd95_is_the_larger_directed_percentile(tmp_path):
    reference = np.zeros((16, 16, 64), np.uint8)
    reference[3:13, 3:13, 3:13] = 1
    predicted = reference.copy()
    predicted[6:10, 6:10, 50:53] = 1
    result = scored(tmp_path, {"a": (predicted, reference)})
    assert (result.mean.hd95, result.mean.hd) == (39, 40)
    assert "directed" in result.as_dict()["definitions"]["hd95"]


def test_empty_masks_are_counted(tmp_path):
    full, empty = cube(2, 2, 2), cube(0, 0, 0, value=0)
    cases = {
        "same": (full, full),
        "missed": (empty, full),
        "made": (full, empty),
        "no": (empty, empty),
    }
    result = scored(tmp_path, cases, np.diag([1, 2, 2, 1]))
    label = result.labels["1"]
    assert (label.scored, label.empty_prediction, label.empty_reference, label.both_empty) == (
        3,
        1,
        1,
        1,
    )
    assert (result.mean.dice, result.mean.surface_dice) == pytest.approx((1 / 3, 1 / 3))
    assert result.mean.hd95 == result.mean.hd == pytest.approx(2 * 36 / 3)
    assert math.isnan(result.cases["no"]["1"].dice)
    assert (
        json.loads(json.dumps(result.as_dict(), allow_nan=False))["cases"]["no"]["1"]["hd"] is None
    )


def test_nothing_anywhere_has_no_score(tmp_path):
    empty = cube(0, 0, 0, value=0)
    assert scored(tmp_path, {"a": (empty, empty)}).as_dict()["mean"]["dice"] is None


def test_an_oblique_header_does_not_move_the_tolerance(tmp_path):
    for degrees in range(1, 9):
        affine = oblique((1, 1, 1), (degrees, 2 * degrees, 0))
        assert (
            scored(tmp_path, {"a": (cube(2, 2, 2), cube(3, 2, 2))}, affine).mean.surface_dice == 1
        )


def test_a_missing_prediction_is_an_error(tmp_path):
    scored(tmp_path, dict.fromkeys("ab", (cube(2, 2, 2),) * 2))
    (tmp_path / "predicted/b.nii.gz").unlink()
    with pytest.raises(IbunetError, match="1 of 2 references have no prediction: b"):
        evaluate(tmp_path / "predicted", tmp_path / "truth")
    assert list(evaluate(tmp_path / "predicted", tmp_path / "truth", cases=["a"]).cases) == ["a"]


def test_masks_are_compared_in_the_world(tmp_path):
    mask = cube(1, 3, 6)
    truth = save(tmp_path / "truth.nii", mask, oblique())
    turned = save(tmp_path / "turned.nii", *stored_as(mask, oblique(), (1, 2, 0), (1, 0, 1)))
    assert evaluate(turned, truth).mean.dice == 1
    with pytest.raises(IbunetError, match="not on the grid of its reference"):
        evaluate(save(tmp_path / "elsewhere.nii", mask), truth)


@pytest.mark.parametrize("references", [".", "labelsTr"])
def test_regions_and_ignored_voxels(tmp_path, references):
    reference = np.maximum(cube(2, 2, 2, size=6), cube(3, 3, 3, size=2, value=2))
    predicted = cube(2, 2, 2, size=6, value=2)
    reference[10:], predicted[10:] = 3, 1
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    cases = [(scene(0, (12, 12, 12))[0], reference)]
    root = raw_dataset(tmp_path / "data", cases, labels=labels, regions_class_order=[1, 2])
    save(tmp_path / "out/c0.nii.gz", predicted)
    shutil.copy(root / "dataset.json", tmp_path / "out")  # as nnU-Net does
    result = evaluate(tmp_path / "out", root / references)
    assert {name: s.dice for name, s in result.labels.items()} == {"whole": 1, "core": 16 / 224}
    save(tmp_path / "out/c0.nii.gz", predicted * 5)
    with pytest.raises(IbunetError, match="holds 5, 10"):
        evaluate(tmp_path / "out", root / references)


def test_the_table_keeps_text_inert_and_other_files_safe(tmp_path):
    result = scored(tmp_path, {"=1+1": (cube(2, 2, 2), cube(2, 2, 4))})
    for _ in range(2):
        result.write_csv(tmp_path / "scores.csv")
    (row,) = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    assert (row["case"], row["dice"], row["hd"]) == ("'=1+1", "0.5", "2.0")
    (tmp_path / "cases.csv").write_text("case,image,mask\n")
    with pytest.raises(IbunetError, match="not replaced"):
        result.write_csv(tmp_path / "cases.csv")
    assert (tmp_path / "cases.csv").read_text() == "case,image,mask\n"
