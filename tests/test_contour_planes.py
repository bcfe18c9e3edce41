"""RTSTRUCT planes unlike the slices, ROIs in several frames, Slicer headers, partial overlaps."""

import csv
import json

import numpy as np
import pytest
import torch
from dicoms import block, item, patient, square, write_rtstruct, write_series
from helpers import CPU, raw_dataset, scene, train_small
from pydicom import dcmread

import ibunet
from ibunet import IbunetError, Segment, Volume, read_volume
from ibunet.datasets.labels import Label, LabelScheme
from ibunet.inference.components import postprocess
from ibunet.inference.decisions import Decider
from ibunet.models.card import Postprocessing

VOXELS = np.random.default_rng(0).integers(0, 99, (16, 16, 40))


def read_slice_counts(tmp_path, structures, **options):
    """Return each ROI's voxel count per slice. Planes are given as slice indices."""
    files = write_series(tmp_path / "ct", VOXELS)
    path = write_rtstruct(tmp_path / "rs.dcm", files[0], structures)
    mask = read_volume(path, like=tmp_path / "ct", **options)
    return {s.name: np.isin(mask.voxels, s.values).sum(axis=(0, 1)) for s in mask.segments}


def make_prism(planes, i=(2, 6)):
    return [square(i, (3, 8), plane) for plane in planes]


@pytest.mark.parametrize(
    ("planes", "first", "stop"),
    [
        (np.arange(9.75, 20, 0.5), 10, 20),
        (np.arange(9.7, 19.4, 0.4), 10, 20),
        (np.arange(10.5, 20), 10, 20),
        (np.arange(10.25, 19, 1.5), 10, 19),
        (range(11, 21, 3), 10, 22),
        ([9.75, 10.25, 10.75, 11.25, 12, 14, 16, 18], 10, 19),
        ([10.3, 10.4, 10.5], 10, 11),
    ],
    ids=["halves", "0.4", "between", "1.5", "every third", "two spacings", "thinner than a slice"],
)
def test_planes_stand_for_slabs(tmp_path, planes, first, stop):
    counts = read_slice_counts(tmp_path, {"GTV": make_prism(planes)})["GTV"]
    assert counts.tolist() == [20 * (first <= index < stop) for index in range(40)]


def test_each_roi_has_its_own_plane_spacing_and_true_gaps_stay(tmp_path):
    structures = {
        "fine": make_prism(np.arange(4.75, 10, 0.5)),
        "coarse": make_prism(range(12, 25, 3), (8, 12)),
        "two lesions": make_prism([30, 31, 32, 35, 36]),
    }
    counts = read_slice_counts(tmp_path, structures)
    assert np.flatnonzero(counts["fine"]).tolist() == [*range(5, 10)]
    assert np.flatnonzero(counts["coarse"]).tolist() == [*range(11, 26)]
    assert np.flatnonzero(counts["two lesions"]).tolist() == [30, 31, 32, 35, 36]


def test_our_own_alternating_slices_come_back_unchanged(tmp_path):
    write_series(tmp_path / "ct", VOXELS)
    scan, mask = read_volume(tmp_path / "ct"), np.zeros(VOXELS.shape, np.uint8)
    mask[2:6, 3:8, 4:20:2] = 1
    ibunet.write_volume(Volume(mask, scan.affine), tmp_path / "a.rtstruct.dcm", like=scan)
    assert np.array_equal(read_volume(tmp_path / "a.rtstruct.dcm", like=scan).voxels, mask)


def write_two_frames(root, roi_frames):
    """An MR and a CT in different frames, and one RTSTRUCT with a GTV in each of `roi_frames`."""
    files = {m: write_series(root / m, VOXELS, modality=m, **patient()) for m in ("MR", "CT")}
    headers = {modality: dcmread(paths[0]) for modality, paths in files.items()}
    structures = {f"{m}": block((2, 6), (3, 8), (5, 8 if m == "MR" else 10)) for m in roi_frames}
    dataset = dcmread(path := write_rtstruct(root / "rs.dcm", files["MR"][0], structures))
    series = item(SeriesInstanceUID=headers["CT"].SeriesInstanceUID)
    dataset.ReferencedFrameOfReferenceSequence.append(
        item(
            FrameOfReferenceUID=headers["CT"].FrameOfReferenceUID,
            RTReferencedStudySequence=[item(RTReferencedSeriesSequence=[series])],
        )
    )
    for region in dataset.StructureSetROISequence:
        region.ReferencedFrameOfReferenceUID = headers[region.ROIName].FrameOfReferenceUID
        region.ROIName = "GTV"
    dataset.save_as(path)
    return path


def test_an_roi_belongs_to_the_scan_of_its_own_frame(tmp_path):
    path = write_two_frames(tmp_path / "p1", ["CT"])
    assert read_volume(path, like=tmp_path / "p1/CT").voxels.sum() == 100
    with pytest.raises(IbunetError, match=r"another (scan|frame)"):
        read_volume(path, like=tmp_path / "p1/MR")
    assert [channel.modality for channel in ibunet.check(tmp_path).channels] == ["CT"]


def test_rois_of_one_name_in_two_frames_go_to_their_own_scans(tmp_path):
    path = write_two_frames(tmp_path, ["MR", "CT"])
    assert [read_volume(path, like=tmp_path / m).voxels.sum() for m in ("MR", "CT")] == [60, 100]


@pytest.mark.parametrize("name", ["a.nrrd", "A.NRRD"])
def test_a_slicer_segmentation_is_read_by_its_header(tmp_path, name):
    mask = scene(0)[1]
    segments = (Segment("spleen", (1,)), Segment("liver", (2,)))
    ibunet.write_volume(Volume(mask, np.eye(4), segments=segments), tmp_path / "a.seg.nrrd")
    path = (tmp_path / "a.seg.nrrd").rename(tmp_path / name)
    voxels = read_volume(path, structures=["liver", "spleen"]).voxels
    assert np.array_equal(voxels, np.array([0, 2, 1])[mask])


REGIONS = {"background": 0, "A": [1, 3], "B": [2, 3]}


@pytest.fixture(scope="module")
def overlap_root(tmp_path_factory, quick_recipe):
    root, cases = tmp_path_factory.mktemp("overlap"), []
    mask = np.zeros((16, 16, 16), np.uint8)
    mask[2:14, 2:10, 2:14] += 1
    mask[2:14, 6:14, 2:14] += 2
    for seed in range(2):
        cases.append((np.random.default_rng(seed).normal(100 + 80.0 * mask, 5).astype("f4"), mask))
    raw_dataset(root / "data", cases, labels=REGIONS, regions_class_order=[1, 2])
    train_small(root / "data", root / "model", steps=150, recipe=quick_recipe)
    return root


@pytest.mark.parametrize("format", ["nifti", "nrrd"])
def test_partial_overlaps_stay_in_masks_volumes_and_scores(overlap_root, tmp_path, format):
    ibunet.predict(
        overlap_root / "model", overlap_root / "data", tmp_path, format=format, device="cpu"
    )
    scores = ibunet.evaluate(tmp_path, overlap_root / "data").labels
    assert min(scores["A"].dice, scores["B"].dice) > 0.9
    volumes = [
        float(row["volume_ml"]) for row in csv.DictReader((tmp_path / "predictions.csv").open())
    ]
    assert volumes == pytest.approx([12 * 8 * 12 / 1000] * 4, rel=0.15)
    assert not json.loads((overlap_root / "model/model.json").read_text())["settings"]["labels"][
        "combined"
    ]


def test_only_nested_regions_are_written_over_each_other():
    def make_scheme(*regions):
        labels = [Label(name=str(r), values=r, written=r[0]) for r in regions]
        return LabelScheme(labels=tuple(labels), regions=True)

    assert not make_scheme((1, 2, 3), (2, 3), (3,)).has_partial_overlap
    assert make_scheme((3,), (1, 2, 3)).has_partial_overlap
    labels = make_scheme((1, 3), (2, 3)).model_copy(update={"combined": True})
    decider, logits = Decider(labels, CPU), torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])
    assert decider.written[decider.choose(logits)].tolist() == [3, 1, 2, 0]
    mask = np.array([1, 1, 1, 0, 3, 2], np.uint8).reshape(1, 1, -1)
    kept = postprocess(mask, labels, Postprocessing(labels=("(1, 3)",)))
    assert kept.ravel().tolist() == [1, 1, 1, 0, 2, 2]
