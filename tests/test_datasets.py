import json
import shutil
import unicodedata

import numpy as np
import pytest
import SimpleITK as sitk
from helpers import PUBLIC, needs_public_data, plain_dataset, raw_dataset, save, scene, stored_as
from hypothesis import given
from hypothesis import strategies as st

from ibunet import IbunetError, IbunetWarning, check
from ibunet.datasets import descriptor
from ibunet.datasets.cases import case_names
from ibunet.datasets.folds import make_folds
from ibunet.datasets.layouts import open_dataset
from ibunet.datasets.modality import named_modality
from ibunet.storage import read_text

TABLE = "case,image,mask,patient,site\n" + "".join(
    f"é{i},images/c{i}.nii.gz,masks/c{i}.nii.gz,p{i // 2},s{i % 2}\n" for i in range(4)
)


def names(survey):
    assert not survey.faults
    return [summary.case.name for summary in survey.cases]


def test_decathlon_with_channels_in_one_file(tmp_path):
    image, mask = scene(0)
    save(tmp_path / "imagesTr/p_01.nii.gz", np.stack([image, -image], axis=-1))
    save(tmp_path / "labelsTr/p_01.nii.gz", mask)
    descriptor = {
        "modality": {"1": "ADC", "0": "T2"},
        "labels": {"0": "background", "2": "TZ", "1": "PZ"},
        "training": [{"image": "./imagesTr/p_01.nii.gz", "label": "./labelsTr/p_01.nii.gz"}],
    }
    (tmp_path / "dataset.json").write_text(json.dumps(descriptor), encoding="utf-8-sig")
    survey = check(tmp_path)
    assert names(survey) == ["p_01"]
    assert [(c.name, c.modality) for c in survey.channels] == [("T2", "MR"), ("ADC", "MR")]
    assert [(label.name, label.written) for label in survey.labels.labels] == [("PZ", 1), ("TZ", 2)]


def test_raw_with_regions_and_ignore(tmp_path):
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    raw_dataset(
        tmp_path, [scene(0)], channels=("CT", "PET"), labels=labels, regions_class_order=[1, 2]
    )
    survey = check(tmp_path)
    assert names(survey) == ["c0"]
    assert (survey.labels.regions, survey.labels.ignore, survey.labels.outputs) == (True, 3, 2)
    assert survey.labels.encode(np.array([[[0, 3, 2, 1]]])).tolist() == [[[0, 3, 2, 1]]]
    assert [channel.modality for channel in survey.channels] == ["CT", "PET"]


def test_raw_with_listed_files(tmp_path):
    listed = {"x": {"images": ["imagesTr/c1_0000.nii.gz"], "label": "labelsTr/c1.nii.gz"}}
    survey = check(raw_dataset(tmp_path, [scene(0), scene(1)], dataset=listed))
    assert names(survey) == ["x"]
    assert "announces 2 cases" in survey.warnings[0]


@pytest.mark.parametrize(
    ("labels", "more", "message"),
    [
        ({"background": 0, "whole": [1, 2]}, {}, "regions_class_order"),
        ({"background": 0, "a": [1, 2], "b": 2}, {"regions_class_order": [2, 1]}, "own values"),
        ({"background": 1, "a": 2}, {}, "background must have the value 0"),
        ({"background": 0, "a": 1, "b": 1}, {}, "value of its own"),
    ],
)
def test_senseless_labels_are_refused(tmp_path, labels, more, message):
    with pytest.raises(IbunetError, match=f"dataset.json.*{message}"):
        check(raw_dataset(tmp_path, [scene(0)], labels=labels, **more))


def test_awkward_file_names(tmp_path):
    image, mask = scene(0)
    save(tmp_path / "Images" / unicodedata.normalize("NFD", "Zoé v1.2.NII.GZ"), image)
    save(tmp_path / "Labels" / "Zoé v1.2_seg.nii", mask)
    for junk in ("._Zoé v1.2.nii.gz", ".DS_Store", "notes.txt"):
        (tmp_path / "Images" / junk).write_text("junk")
    assert names(check(tmp_path, cases=["Zoé v1.2"])) == names(check(tmp_path)) == ["Zoé v1.2"]


def test_promise12_pairs_in_one_folder(tmp_path):
    for index in range(2):
        for array, tag in zip(scene(index), ("", "_segmentation"), strict=True):
            sitk.WriteImage(sitk.GetImageFromArray(array), tmp_path / f"Case0{index}{tag}.mhd")
    assert names(check(tmp_path)) == ["Case00", "Case01"]


def test_masks_tell_numbered_cases_from_channels(tmp_path):
    for index in range(2):
        for array, folder in zip(scene(index), ("images", "masks"), strict=True):
            save(tmp_path / folder / f"case_{index:04}.nii.gz", array)
    assert names(check(tmp_path)) == ["case_0000", "case_0001"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: (text.replace(",", ";") + ";;;;\n\n").encode("cp1252"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: ("My study\n\n" + text.replace("case,image", " Case ID , IMAGE")).encode(),
        lambda text: text.replace("/", "\\").replace("\n", "\r").encode(),
    ],
)
def test_tables_as_spreadsheets_save_them(tmp_path, saved):
    (tmp_path / "clean.csv").write_bytes(TABLE.encode())
    (tmp_path / "saved.csv").write_bytes(saved(TABLE))
    clean = open_dataset(tmp_path / "clean.csv")
    assert open_dataset(tmp_path / "saved.csv") == clean
    assert (clean.cases[3].name, clean.cases[3].patient, clean.cases[3].site) == ("é3", "p1", "s1")


@pytest.mark.parametrize(
    "data",
    [
        "a 1\nbé\n".encode(),
        "\ufeffCase\r\na 1\r\n\r\nbé\r\n".encode(),
        "a 1;\nbé;\n;\n".encode("cp1252"),
        'site;CASE\nx;"a 1"\ny; bé \n'.encode(),
        "a 1.nii.gz\r\nbé.nrrd".encode("utf-16"),
    ],
)
def test_case_lists_as_people_save_them(tmp_path, data):
    (tmp_path / "list.txt").write_bytes(data)
    assert case_names(tmp_path / "list.txt") == ["a 1", "bé"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("../up,a.nii,b.nii", "case name"),
        ("x,,b.nii", "lacks an image"),
        ("x,a,b.nii,c", "more cells"),
    ],
)
def test_bad_rows_are_named_by_line(tmp_path, row, message):
    (tmp_path / "cases.csv").write_text(f"case,image,mask\n\n{row}\n")
    with pytest.raises(IbunetError, match=f"Line 3 .*{message}"):
        check(tmp_path / "cases.csv")


def test_unknown_and_empty_case_lists_are_refused(dataset):
    with pytest.raises(IbunetError, match=r"'c_1'.*Did you mean 'c1'"):
        check(dataset, cases=["c0", "c_1"])
    with pytest.raises(IbunetError, match="empty"):
        check(dataset, cases=[])


def test_every_fault_at_once(tmp_path):
    raw_dataset(tmp_path, [scene(seed) for seed in range(11)])
    image, mask = scene(0)
    far, metres = np.eye(4), np.diag([1e-3, 1e-3, 1e-3, 1])
    far[0, 3] = 300
    save(tmp_path / "imagesTr/c0_0000.nii.gz", np.where(mask == 2, np.nan, image))
    save(tmp_path / "imagesTr/c1_0000.nii.gz", np.where(mask == 2, np.inf, image))
    save(tmp_path / "imagesTr/c2_0000.nii.gz", np.full_like(image, 7))
    save(tmp_path / "labelsTr/c3.nii.gz", mask, far)
    save(tmp_path / "labelsTr/c4.nii.gz", mask * 3)
    (tmp_path / "labelsTr/c5.nii.gz").unlink()
    (tmp_path / "imagesTr/c6_0000.nii.gz").unlink()
    save(tmp_path / "imagesTr/c7_0001.nii.gz", image)
    save(tmp_path / "imagesTr/c8_0000.nii.gz", image, metres)
    save(tmp_path / "labelsTr/c8.nii.gz", mask, metres)
    faults = {fault.case: fault for fault in check(tmp_path).faults}
    expected = [
        "NaN",
        "infinite",
        "constant",
        "300.0 mm",
        "3, 6",
        "no mask",
        "no scan",
        "2 chan",
        "unit",
    ]
    assert len(faults) == len(expected)
    for index, words in enumerate(expected):
        fault = faults[f"c{index}"]
        assert words in str(fault)
        assert fault.file.name.startswith(f"c{index}")
        assert fault.fix
    assert names(check(tmp_path, cases=["c9", "c10"])) == ["c10", "c9"]


def test_faults_of_the_layout_do_not_hide_the_others(tmp_path):
    plain_dataset(tmp_path)
    save(tmp_path / "masks/c0_seg.nii", scene(0)[1])
    save(tmp_path / "images/c1.nii.gz", np.ones((16, 16, 16)))
    clash, constant = map(str, check(tmp_path).faults)
    assert "c0_seg.nii" in clash and "constant" in constant
    assert names(check(tmp_path, cases=["c2"])) == ["c2"]
    (tmp_path / "cases.csv").write_text(TABLE + "x,,masks/c0.nii.gz\n", encoding="utf-8")
    constant, row = sorted(
        map(str, check(tmp_path / "cases.csv").faults), key=lambda f: "Line" in f
    )
    assert "Line 6" in row and "constant" in constant


@given(st.text(st.characters(categories=["L"]), min_size=1))
def test_utf8_is_never_taken_for_something_else(tmp_path_factory, word):
    path = tmp_path_factory.mktemp("text") / "list.txt"
    path.write_bytes(f"patient {word}".encode())
    assert read_text(path) == f"patient {word}"


def test_doubts_are_named(tmp_path):
    plain_dataset(tmp_path, values=(1,))
    mask = np.zeros((16, 16, 16), np.uint8)
    save(tmp_path / "masks/c0.nii.gz", mask)
    mask[8, 8, 7:10] = 255
    save(tmp_path / "masks/c1.nii.gz", mask)
    save(tmp_path / "images/c2.nii.gz", scene(2)[0] * 5 - 1500)
    text = " ".join(check(tmp_path, allow_mismatch=True).warnings)
    for words in ("c0 has no foreground", "c1 has only a few", "c2: Channel 0 has", "never two"):
        assert words in text


def test_patients_and_copies_share_a_fold(tmp_path):
    plain_dataset(tmp_path, 8)
    for array, folder in zip(scene(7), ("images", "masks"), strict=True):
        save(tmp_path / folder / "c8.nii", *stored_as(array, np.eye(4), (2, 0, 1), (1, 0, 0)))
    patients = ["A", "a", "b", "c", "b", "", "", "d", ""]
    rows = [
        f"images/{path.name},masks/{path.name},{patient}"
        for path, patient in zip(sorted((tmp_path / "images").iterdir()), patients, strict=True)
    ]
    (tmp_path / "cases.csv").write_text("\n".join(["image,mask,patient", *rows]))
    survey = check(tmp_path / "cases.csv")
    assert "c7, c8 are duplicates" in survey.warnings[0]
    splits = {make_folds(survey.cases, 3, seed) for seed in range(10)}
    assert len(splits) > 1
    for folds in splits:
        assert sorted(name for fold in folds for name in fold) == names(survey)
        for pair in ({"c0", "c1"}, {"c2", "c4"}, {"c7", "c8"}):
            assert any(pair <= set(fold) for fold in folds)
    with pytest.raises(IbunetError, match="6 distinct patient"):
        make_folds(survey.cases, 7, 0)


@pytest.mark.parametrize(
    ("places", "labels", "expected"),
    [
        ([(4, 24), (6, 22)], "ab", "ab"),  # a pair around the middle
        ([(2, 8), (20, 26)], "ab", "ab"),  # a pair wherever the field of view puts it
        ([(3, 14), (4, 14)], "ab", "ab"),  # one label on a side, the other in the middle
        ([(14, None), (None, 14)], "ab", "ab"),  # one of the twins in each crop
        ([(4, 24), (24, 4)], "ab", ""),
        ([(14, 14), (14, 14)], "ab", ""),
        ([(14, 14), (14, 14)], ["Parotid_L", "lesion"], ["Parotid_L"]),
    ],
)
def test_one_sided_labels(tmp_path, places, labels, expected):
    cases, affines = [], []
    for seed, starts in enumerate(places):
        mask = np.zeros((32, 12, 12), np.uint8)
        for value, start in enumerate(starts, 1):
            if start is not None:
                mask[start : start + 4, 4 * value - 2 : 4 * value + 1, 4:8] = value
        storage = np.eye(4), (2, 0, 1), (seed, 0, 0)
        stored, affine = stored_as(mask, *storage)
        cases.append((scene(seed, stored.shape)[0], stored))
        affines.append(affine)
    declared = {"background": 0, labels[0]: 1, labels[1]: 2}
    survey = check(raw_dataset(tmp_path, cases, labels=declared, affines=affines))
    assert survey.one_sided == tuple(expected)


@pytest.mark.parametrize(
    ("name", "modality"),
    [("T1ce", "MR"), ("CT_arterial", "CT"), ("SUV", "PET"), ("PET/CT", None), ("zscore", None)],
)
def test_modality_by_name(name, modality):
    assert named_modality(name) == modality


def test_modality_can_be_told(dataset):
    assert check(dataset, modality="pet").channels[0].modality == "PET"
    with pytest.raises(IbunetError, match="does not fit"):
        check(dataset, modality="CT,PET")


@needs_public_data
@pytest.mark.parametrize(
    ("scan", "mask", "modality"),
    [
        ("abdomen/example_ct_sm", "abdomen/example_seg", "CT"),
        ("abdomen/example_mr_sm", "abdomen/example_seg_mr", "MR"),
        ("sarcoma-pet/imagesTr/STS_001_0000", "sarcoma-pet/labelsTr/STS_001", "PET"),
    ],
)
def test_modality_by_real_intensities(tmp_path, scan, mask, modality):
    shutil.copy(PUBLIC / f"{scan}.nii.gz", tmp_path / "a.nii.gz")
    shutil.copy(PUBLIC / f"{mask}.nii.gz", tmp_path / "a_mask.nii.gz")
    assert check(tmp_path).channels[0].modality == modality


def test_a_table_finds_files_however_its_accents_are_spelt(tmp_path):
    for name, voxels in zip(("Z\u00fcrich", "Gene\u0300ve"), scene(0), strict=True):
        save(tmp_path / f"{name}.nii.gz", voxels)
    (tmp_path / "t.csv").write_text("image,mask\nZu\u0308rich.nii.gz,Gen\u00e8ve.nii.gz", "utf-8")
    assert len(check(tmp_path / "t.csv").cases) == 1


def described(root, folds, scenes=range(4)):
    """A raw dataset in nnU-Net's tree, with these (train, val) pairs of case numbers."""
    raw = raw_dataset(root / "nnUNet_raw/Dataset001_A", [*map(scene, scenes)])
    splits = [{"train": [f"c{n}" for n in a], "val": [f"c{n}" for n in b]} for a, b in folds]
    (root / "nnUNet_preprocessed/Dataset001_A").mkdir(parents=True)
    (root / "nnUNet_preprocessed/Dataset001_A/splits_final.json").write_text(json.dumps(splits))
    return raw


def folds_of(dataset, count, **options):
    survey = check(dataset, **options)
    return make_folds(survey.cases, count, 0, survey.source.splits)


def test_nnunets_splits_are_honoured_wherever_it_keeps_them(tmp_path, monkeypatch):
    monkeypatch.delenv("nnUNet_preprocessed", raising=False)
    raw = described(tmp_path, [("123", "0"), ("0", "123")])
    assert folds_of(raw, 2) == (("c0",), ("c1", "c2", "c3"))
    assert folds_of(raw, 2, cases=["c0", "c2"]) == (("c0",), ("c2",))
    with pytest.raises(IbunetError, match="fold 0 has none of these cases"):
        folds_of(raw, 2, cases=["c1", "c2"])
    with pytest.warns(IbunetWarning, match="has 2 fold.*not used for 4"):
        assert len(folds_of(raw, 4)) == 4
    (tmp_path / "nnUNet_preprocessed").rename(tmp_path / "elsewhere")
    assert [*map(len, folds_of(raw, 2))] == [2, 2]
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "elsewhere"))
    assert [*map(len, folds_of(raw, 2))] == [1, 3]
    (raw / "splits_final.json").write_text('[{"train": ["c0", "c1", "c2"], "val": ["c3"]}]')
    assert folds_of(raw, 1) == (("c3",),)


@pytest.mark.parametrize(
    ("folds", "scenes", "message"),
    [
        ([("12", "0")], range(4), "c3 on neither side"),
        ([("0123", "0")], range(4), "trains on c0 and validates on them"),
        ([("123", "0"), ("23", "01")], range(4), "fold 1 validates on c0, as an earlier"),
        ([("123", "0")], [0, 1, 2, 0], "trains on c3 and validates on the same patient or a copy"),
    ],
)
def test_splits_that_cannot_be_followed_are_refused(tmp_path, monkeypatch, folds, scenes, message):
    monkeypatch.delenv("nnUNet_preprocessed", raising=False)
    with pytest.raises(IbunetError, match=f"splits_final.json.*{message}"):
        folds_of(described(tmp_path, folds, scenes), len(folds))


def test_the_channel_files_of_nnunet_v1_are_listed_once(tmp_path, monkeypatch):
    raw_dataset(tmp_path, [scene(seed) for seed in range(5)])
    training = [
        {"image": f"./imagesTr/c{n}.nii.gz", "label": f"./labelsTr/c{n}.nii.gz"} for n in range(5)
    ]
    (tmp_path / "dataset.json").write_text(
        json.dumps({"labels": {"0": "background", "1": "a", "2": "b"}, "training": training})
    )
    listed, list_files = [], descriptor.volume_files
    monkeypatch.setattr(
        descriptor, "volume_files", lambda path: listed.append(path.name) or list_files(path)
    )
    assert len(check(tmp_path).cases) == 5 and listed.count("imagesTr") == 1
