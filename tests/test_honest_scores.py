"""Copies of training scans, labels that are numbered differently, and cases that are no test."""

import csv
import json

import nibabel as nib
import numpy as np
import pytest
from dicoms import write_series
from helpers import (
    PUBLIC,
    needs_public_data,
    plain_dataset,
    raw_dataset,
    run,
    save,
    scene,
    stored_as,
)
from scipy import ndimage

import ibunet
from ibunet import IbunetError, Segment, Volume
from ibunet.datasets.folds import patients
from ibunet.volumes.contents import as_scan
from ibunet.volumes.signature import ScanSignature, find_copies

IMAGE, MASK = scene(0)
SWAPPED = np.array([0, 2, 1], np.uint8)[MASK]


def resample(voxels, affine, factors):
    resampled = ndimage.zoom(voxels, factors, order=1, grid_mode=True, mode="nearest")
    return resampled, affine @ np.diag([*np.divide(voxels.shape, resampled.shape), 1])


COPIES = {
    "rounded": lambda voxels, affine: (np.rint(voxels * 255 / voxels.max()), affine),
    "upsampled": lambda voxels, affine: resample(voxels, affine, (2, 1, 2)),
    "cropped": lambda voxels, affine: (voxels[1:, :-1], affine),
    "reordered crop": lambda v, affine: stored_as(v[:, 2:], affine, (2, 0, 1), (1, 0, 1)),
}


@pytest.mark.parametrize("make_copy", COPIES.values(), ids=COPIES)
def test_a_copy_shares_a_fold_and_is_no_test(model_folder, tmp_path, make_copy):
    image, affine = make_copy(IMAGE, np.eye(4))
    root = plain_dataset(tmp_path / "data")
    copy = save(root / "images/copy.nii.gz", image, affine)
    save(root / "masks/copy.nii.gz", (image > image.mean()).astype(np.uint8), affine)
    assert patients(ibunet.check(root).cases) == [["c0", "copy"], ["c1"], ["c2"], ["c3"]]
    (tmp_path / "train.txt").write_text("c0")
    (tmp_path / "test.txt").write_text("copy")
    split = "split = { train = 'train.txt', test = 'test.txt' }"
    (tmp_path / "s.toml").write_text(f"dataset = 'data'\n{split}\n[[models]]\nname = 'a'")
    with pytest.raises(IbunetError, match="copy share a scan"):
        ibunet.study(tmp_path / "s.toml", tmp_path / "out")
    with pytest.raises(IbunetError, match="trained on the scans of c1, copy"):
        ibunet.train(root, tmp_path / "m", cases=["c1", "copy"], folds=2, from_model=model_folder)
    assert "training" in ibunet.load(model_folder).predict(copy).segments[0].provenance


def test_scans_with_one_anatomy_and_independent_noise_are_no_copies():
    anatomy = 100.0 * ndimage.zoom(MASK, 2, order=0)
    scans = [
        anatomy + np.random.default_rng(seed).normal(100, 8, anatomy.shape) for seed in range(12)
    ]
    assert not find_copies([ScanSignature.from_scan(as_scan(Volume(s, np.eye(4)))) for s in scans])


@needs_public_data
@pytest.mark.parametrize(
    "directory", ["msd-hippocampus/imagesTr", "promise12/images", "openkbp/images"]
)
def test_copies_of_real_scans_are_found_and_nothing_else(directory):
    scans = [
        as_scan(ibunet.read_volume(path)) for path in sorted((PUBLIC / directory).iterdir())[:12]
    ]
    edits = [
        *COPIES.values(),
        lambda voxels, affine: resample(voxels, affine, (0.7, 0.7, 1)),
        lambda voxels, affine: (voxels[6:-6, 8:-4, 3:], affine),
    ]
    scans += [
        as_scan(Volume(*edit(s.voxels[0], s.affine))) for s, edit in zip(scans, edits, strict=False)
    ]
    assert find_copies([*map(ScanSignature.from_scan, scans)]) == {(i, 12 + i) for i in range(6)}


@pytest.fixture
def references(tmp_path):
    return raw_dataset(tmp_path / "references", [(IMAGE, MASK)])


def write_prediction(directory, voxels, names=(), extension=".nii.gz"):
    segments = tuple(Segment(name, (value,)) for value, name in enumerate(names, 1))
    ibunet.write_volume(Volume(voxels, np.eye(4), segments=segments), directory / f"c0{extension}")
    return directory


def test_labels_are_matched_by_the_predictions_dataset_json(references, tmp_path):
    predictions = write_prediction(tmp_path / "p", SWAPPED)
    labels = {"background": 0, "Core": 1, "Shell": 2}
    (predictions / "dataset.json").write_text(json.dumps({"labels": labels}))
    for path in (predictions, predictions / "c0.nii.gz"):
        assert ibunet.evaluate(path, references).mean.dice == 1


def test_two_named_label_maps_are_matched_by_name(tmp_path):
    extra = np.where(np.indices(MASK.shape)[0] == 0, 3, SWAPPED).astype(np.uint8)
    predictions = write_prediction(tmp_path / "p", extra, ["core", "shell", "couch"])
    scores = ibunet.evaluate(predictions, write_prediction(tmp_path / "r", MASK, ["shell", "core"]))
    assert {name: label.dice for name, label in scores.labels.items()} == {"shell": 1, "core": 1}


@pytest.mark.parametrize("extension", [".nii.gz", ".seg.nrrd"])
@pytest.mark.parametrize("names", [("1", "2"), ("shell", "core")])
def test_one_structure_of_our_own_masks_is_scored_as_among_all(
    references, tmp_path, names, extension
):
    predictions = write_prediction(tmp_path / "p", np.roll(MASK, 1, 0), names, extension)
    expected = ibunet.evaluate(predictions, references).labels["core"].dice
    assert 0.7 < expected == ibunet.evaluate(predictions, references, structures="core").mean.dice


@pytest.mark.parametrize(
    ("voxels", "names", "structures", "message"),
    [
        (MASK, ["kidney", "bladder"], None, "lacks 'shell', 'core'"),
        (SWAPPED, [], None, "value 1 coincides with the reference value 2"),
        ((MASK == 2).astype(np.uint8), [], "core", "value 1 coincides with the reference value 2"),
    ],
)
def test_values_that_differ_in_meaning_are_refused(
    references, tmp_path, voxels, names, structures, message
):
    with pytest.raises(IbunetError, match=message):
        ibunet.evaluate(
            write_prediction(tmp_path / "p", voxels, names), references, structures=structures
        )


def test_1_and_255_are_one_structure_and_a_true_swap_can_be_scored(tmp_path):
    ones, full = (write_prediction(tmp_path / str(v), (MASK > 0) * np.uint8(v)) for v in (1, 255))
    assert {name: label.dice for name, label in ibunet.evaluate(ones, full).labels.items()} == {
        "255": 1
    }
    pair = write_prediction(tmp_path / "p", SWAPPED), write_prediction(tmp_path / "r", MASK)
    assert ibunet.evaluate(*pair, structures=["a", "b"]).mean.dice == 0


def test_training_cases_and_unedited_references_are_summarised_apart(model_folder, tmp_path):
    root, out = plain_dataset(tmp_path / "data", 7, values=(100, 2035)), tmp_path / "out"
    model = ibunet.load(model_folder, device="cpu")
    ibunet.predict(model, root, out)
    for name in ("c4", "c5"):  # of another run, so that they differ from the scored masks
        ibunet.write_volume(
            model.predict(root / f"images/{name}.nii.gz", flips=False),
            root / f"masks/{name}.nii.gz",
        )
    image = nib.load(root / "masks/c5.nii.gz")
    nib.Nifti1Image(np.roll(image.dataobj, 1, 0), image.affine, image.header).to_filename(
        image.get_filename()
    )
    result = run(
        "evaluate", out, root, "--json", "-o", tmp_path / "s.csv", "--report", tmp_path / "r.html"
    )
    scores = json.loads(result.stdout)
    groups = {name: group["cases"] for name, group in scores["groups"].items()}
    assert groups == {"training": ["c0", "c1", "c2", "c3"], "unedited_reference": ["c4"]}
    assert scores["mean"] == ibunet.evaluate(out, root, cases=["c5", "c6"]).as_dict()["mean"]
    assert [row["group"] for row in csv.DictReader((tmp_path / "s.csv").open())][6::2] == [
        "training",
        "unedited_reference",
        "",
        "",
    ]
    assert "no independent test" in (tmp_path / "r.html").read_text("utf-8")
    assert [row.cases for row in ibunet.compare([root / "masks", out], root).rows] == [2, 2]
    assert (
        "no independent test" in run("evaluate", out / "c0.nii.gz", root / "masks/c0.nii.gz").stdout
    )


@pytest.mark.parametrize("extension", [".nrrd", ".seg.nrrd", ".seg.dcm", ".rtstruct.dcm"])
def test_an_unedited_prediction_is_recognised_in_every_format(model_folder, tmp_path, extension):
    write_series(tmp_path / "data/p0/mr", scene(9)[0], np.eye(4), "MR")
    mask = ibunet.load(model_folder, device="cpu").predict(tmp_path / "data/p0/mr")
    ibunet.write_volume(mask, tmp_path / f"data/p0/mask_seg{extension}")
    save(tmp_path / "other/p0.nii.gz", scene(9, values=(100, 2035))[1])
    assert ibunet.evaluate(tmp_path / "other", tmp_path / "data").case_groups == {
        "p0": "unedited_reference"
    }


def test_compare_takes_its_patients_from_the_references_table(tmp_path):
    plain_dataset(tmp_path / "data")
    for index in range(4):
        mask = nib.load(tmp_path / f"data/masks/c{index}.nii.gz")
        shifted = np.roll(np.asarray(mask.dataobj), 1 + index // 2, axis=0)
        save(tmp_path / f"predicted/c{index}.nii.gz", shifted, mask.affine)
    widths = []
    for subjects in ("1234", "1122"):
        lines = [
            f"c{index},data/images/c{index}.nii.gz,data/masks/c{index}.nii.gz,{subject}"
            for index, subject in enumerate(subjects)
        ]
        (tmp_path / "cases.csv").write_text("\n".join(["case,image,mask,Subject ID", *lines]))
        (row,) = ibunet.compare([tmp_path / "predicted"], tmp_path / "cases.csv").rows
        widths.append(row.scores["hd95"].high - row.scores["hd95"].mean)
    assert widths[1] > 3 * widths[0] > 0


@needs_public_data
def test_two_phases_of_a_known_patient_share_a_fold_without_a_warning():
    names = [f"patient00{number}_{phase}" for number in (1, 2) for phase in ("ED", "ES")]
    survey = ibunet.check(PUBLIC / "acdc", cases=names)
    assert patients(survey.cases) == [names[:2], names[2:]] and not survey.warnings
