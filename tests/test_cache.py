"""The preprocessing cache: its keys, what it stores, and its bound."""

import gc

import numpy as np
import pytest
from helpers import CPU, make_step, oblique, plain_dataset, raw_dataset, save, scene

import ibunet
from ibunet import IbunetError
from ibunet.training.cache import PreprocessingCache


def list_entries(cache, pattern="*.npy"):
    return {path.name: path.stat().st_size for path in cache.glob(pattern)}


def fill_cache(root, cache, **plan_changes):
    make_step(root, cache=cache, **plan_changes)
    gc.collect()  # ends the run's lease
    return list_entries(cache)


def test_an_edited_mask_adds_only_its_own_arrays(tmp_path):
    root, cache = plain_dataset(tmp_path / "data"), tmp_path / "cache"
    before = fill_cache(root, cache)
    save(root / "masks/c0.nii.gz", np.roll(scene(0)[1], 1, 1))
    added = fill_cache(root, cache).keys() - before.keys()
    assert sorted(name[33:] for name in added) == ["anchors.npy", "codes.npy"]


def test_the_cache_is_bounded_and_keeps_other_files_and_live_runs(tmp_path):
    cache = tmp_path / "cache"
    live = make_step(plain_dataset(tmp_path / "live", 1, shape=(12, 12, 12)), cache=cache)
    live_entries, sizes = list_entries(cache), []
    (cache / "mine.npy").write_text("mine")
    for shift in range(5):  # each changes the CT window, and so every image
        cases = [(image - 400 - shift, mask) for image, mask in map(scene, range(4))]
        sizes.append(
            sum(fill_cache(raw_dataset(tmp_path / "ct", cases, channels=["CT"]), cache).values())
        )
    assert max(sizes) <= 1.5 * sizes[0]
    assert {*live_entries, "mine.npy"} <= list_entries(cache).keys() and live.patches(0)


def test_a_stack_is_cached_alike_on_either_side_of_45_degrees(tmp_path):
    images = []
    plan = ibunet.plan(plain_dataset(tmp_path / "axial", 1, np.diag([1, 1, 4, 1])))
    for degrees in (44, 46):
        survey = ibunet.check(
            plain_dataset(tmp_path / str(degrees), 1, oblique((1, 1, 4), (degrees, 0, 0)))
        )
        cache = PreprocessingCache(tmp_path / "cache", plan, survey.labels, survey.cases)
        cache.fill(survey.cases[0], CPU)
        images.append(cache.open(survey.cases[0]).image)
    assert np.array_equal(*images)


def test_a_file_that_changes_after_the_check_is_not_cached_under_the_old_key(tmp_path):
    root = plain_dataset(tmp_path / "data", 1)
    survey = ibunet.check(root)
    cache = PreprocessingCache(tmp_path / "cache", ibunet.plan(root), survey.labels, survey.cases)
    save(root / "masks/c0.nii.gz", scene(5)[1])
    with pytest.raises(IbunetError, match="changed after the dataset was checked"):
        cache.fill(survey.cases[0], CPU)
    assert not list_entries(tmp_path / "cache")
