"""Scans that do not suit a model, inconsistent training sets, and the flags of softer signs."""

import csv

import numpy as np
import pytest
from dicoms import write_series
from helpers import (
    PUBLIC,
    narrow,
    needs_public_data,
    plain_dataset,
    raw_dataset,
    run,
    save,
    scene,
    train_small,
)

import ibunet
from ibunet import IbunetError, Volume
from ibunet.datasets.channel_names import find_name_mismatch
from ibunet.datasets.compatibility import ScanProfile
from ibunet.inference.suitability import find_label_flags
from ibunet.planning.expectations import find_mismatches
from ibunet.planning.planner import make_plan
from ibunet.volumes.contents import as_scan

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")


def make_scan(kind, seed=0):
    image, mask = scene(seed)
    noise = np.random.default_rng(seed).normal(size=image.shape)
    ct = np.where(mask > 0, image - 170, image - 1100)
    padded = np.pad(ct[1:] + 1024, ((1, 0), (0, 0), (0, 0)), constant_values=-2000)
    pet = 0.8 + 0.1 * noise + 7 * (mask == 2)
    scans = {
        "mr": image,
        "mr standardised": (image - image.mean()) / image.std(),
        "mr scaled": image * 1000,
        "mr noisy": image + 120 * noise,
        "ct": ct,
        "ct + 1024": ct + 1024,
        "ct + 1024, padded": padded,
        "ct windowed": (ct.clip(-1000, 200) + 1000) / 1200,
        "pet": pet,
        "pet in Bq/ml": pet * 3000,
    }
    return scans[kind].astype(np.float32), mask


def write_kinds(root, kinds):
    for seed, kind in enumerate(kinds):
        for directory, voxels in zip(("images", "masks"), make_scan(kind, seed), strict=True):
            save(root / directory / f"c{seed}.nii.gz", voxels)
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A dataset and a model of each modality."""
    root = tmp_path_factory.mktemp("modalities")
    for kind in ("mr", "ct", "pet"):
        train_small(write_kinds(root / kind, [kind] * 2), root / f"{kind}-model", steps=1)
    return root


MR_KINDS = ["mr", "mr standardised", "mr scaled", "mr noisy"]
OTHER_KINDS = ["ct", "ct + 1024, padded", "pet", "pet in Bq/ml"]


@pytest.mark.parametrize("has_range", [True, False], ids=["current", "format 1"])
@pytest.mark.parametrize(
    ("trained", "accepted", "refused"),
    [
        ("mr", MR_KINDS, OTHER_KINDS),
        ("ct", ["ct"], [*MR_KINDS, *OTHER_KINDS[1:], "ct + 1024", "ct windowed"]),
        ("pet", ["pet"], [*MR_KINDS, "ct", "pet in Bq/ml"]),
    ],
)
def test_modalities_and_units(root, trained, accepted, refused, has_range):
    plan = ibunet.load(root / f"{trained}-model").plan
    plan = plan if has_range else plan.model_copy(update={"training_range": None})
    scans = {kind: as_scan(Volume(make_scan(kind, 9)[0], np.eye(4))) for kind in accepted + refused}
    assert [
        k for k, s in scans.items() if find_mismatches(ScanProfile.from_scan(s), plan)
    ] == refused


def test_predict_refuses_one_case_and_the_override_flags_it(root, tmp_path):
    inputs = write_kinds(tmp_path / "in", ["mr", "ct"]) / "images"
    command = ["predict", root / "mr-model", inputs, "-o", tmp_path / "out"]
    assert "Case c1" in (error := run(*command, status=1).stderr) and "--allow-mismatch" in error
    assert [path.name for path in (tmp_path / "out").glob("*.gz")] == ["c0.nii.gz"]
    run(*command, "--allow-mismatch")
    rows = csv.DictReader((tmp_path / "out/predictions.csv").open())
    assert {row["case"] for row in rows if "does not suit" in row["flags"]} == {"c1"}


@pytest.mark.parametrize("option", ["from_model", "plan", "unlabelled"])
def test_training_applies_the_same_check(root, tmp_path, option):
    values = {
        "from_model": root / "ct-model",
        "plan": ibunet.load(root / "ct-model").plan,
        "unlabelled": root / "ct/images",
    }
    options = {option: values[option], "steps": 1, "device": "cpu"}
    if option == "unlabelled":
        options["plan"] = narrow(ibunet.plan(root / "mr"))
    with pytest.raises(IbunetError, match=r"another modality.*--allow-mismatch"):
        ibunet.train(root / "mr", tmp_path / "model", **options)
    assert not (tmp_path / "model").exists()
    model = ibunet.train(root / "mr", tmp_path / "model", allow_mismatch=True, **options)
    assert model.predict(root / "mr/images/c0.nii.gz").shape == (16, 16, 16)


def test_a_study_checks_other_datasets(root, tmp_path):
    study = f"dataset = '{root / 'mr'}'\n[[models]]\nname = 'a'\n[[external]]\nname = 'b'\n"
    (tmp_path / "s.toml").write_text(f"{study}dataset = '{root / 'ct'}'\n")
    with pytest.raises(IbunetError, match="another modality"):
        ibunet.study(tmp_path / "s.toml", tmp_path / "out", steps=1, device="cpu")


@pytest.mark.parametrize(
    ("names", "expected", "is_mismatch"),
    [
        (["adc", "t2w"], ["T2", "ADC"], True),
        (["t1"], ["T1ce"], True),
        (["T2 FLAIR"], ["T2"], True),
        (["venous"], ["arterial"], True),
        (["PET", "CT"], ["CT", "SUV"], True),
        (["T2w", "dwi_adc"], ["t2", "ADC"], False),
        (["T1 post"], ["t1gd"], False),
        (["MRI"], ["T2"], False),
        (["0"], ["cine MR"], False),
        (["SUV"], ["FDG PET"], False),
    ],
)
def test_channel_names(names, expected, is_mismatch):
    assert bool(find_name_mismatch(names, expected)) == is_mismatch


def test_a_dicom_series_of_another_sequence_is_refused(tmp_path):
    model = train_small(raw_dataset(tmp_path / "data", [scene(0)], channels=["T2"]), tmp_path / "m")
    for description in ("t2_tse_tra", "ep2d_diff_ADC"):
        write_series(
            tmp_path / description, scene(1)[0], np.eye(4), "MR", SeriesDescription=description
        )
    assert model.predict(tmp_path / "t2_tse_tra").shape == (16, 16, 16)
    with pytest.raises(IbunetError, match="another sequence"):
        model.predict(tmp_path / "ep2d_diff_ADC")


def test_exchanged_and_barely_overlapping_channels_are_refused(tmp_path):
    data, (image, _) = raw_dataset(tmp_path / "data", [scene(0)], channels=["T2", "ADC"]), scene(1)
    save(data / "imagesTr/c0_0001.nii.gz", 2000 - scene(0)[0])
    model, t2 = train_small(data, tmp_path / "model"), save(tmp_path / "t2.nii", image)
    near, far = (
        save(tmp_path / f"{x}.nii", 2000 - image, np.eye(4) + x * np.eye(4, k=3)) for x in (2, 14)
    )
    assert model.predict([t2, near]).shape == image.shape
    with pytest.raises(IbunetError, match="ADC covers only 12%"):
        model.predict([t2, far])
    with pytest.raises(IbunetError, match="look exchanged"):
        model.predict([near, t2])


@pytest.mark.parametrize(
    ("size", "spacing", "message"),
    [
        (16, (10, 10, 10), "spacing is 10×10×10 mm"),
        (16, (0.1, 0.1, 0.1), "field of view is 1.6×1.6×1.6 mm"),
        (80, (1, 1, 1), "field of view is 80×80×80 mm"),
        (16, (1, 1, 5), None),
        (80, (0.2, 0.2, 0.2), None),
    ],
)
def test_spacing_and_field_of_view(root, size, spacing, message):
    scan = as_scan(Volume(scene(0, (size,) * 3)[0], np.diag([*spacing, 1])))
    mismatches = " ".join(
        find_mismatches(ScanProfile.from_scan(scan), ibunet.load(root / "mr-model").plan)
    )
    assert message in mismatches if message else not mismatches


def get_faults(root, **options):
    return " ".join(map(str, ibunet.check(root, **options).faults))


@pytest.mark.parametrize(
    "kinds", [["ct", "ct", "mr"], ["mr", "mr", "pet"], ["pet", "pet", "pet in Bq/ml"]]
)
def test_mixed_modalities_and_units_stop_training(tmp_path, kinds):
    assert [fault.case for fault in ibunet.check(write_kinds(tmp_path, kinds)).faults] == ["c2"]
    survey = ibunet.check(tmp_path, allow_mismatch=True)
    plan = make_plan(survey)
    assert not survey.faults and plan.channels[0].normalization == "zscore"
    assert not any(find_mismatches(summary.profile, plan) for summary in survey.cases)


def test_one_case_in_another_unit_of_length_stops_training(tmp_path):
    plain_dataset(tmp_path)
    for directory, voxels in zip(("images", "masks"), scene(0), strict=True):
        save(tmp_path / directory / "c0.nii.gz", voxels, np.diag([10, 10, 10, 1]))
    assert "Case c0" in get_faults(tmp_path) and "10×10×10 mm" in get_faults(tmp_path)


@pytest.mark.parametrize(
    ("first", "second", "is_fault"),
    [((1,), (255,), True), ((1, 2), (127, 255), True), ((1,), (2,), False)],
)
def test_two_encodings_of_the_labels_stop_training(tmp_path, first, second, is_fault):
    plain_dataset(tmp_path, values=first)
    save(tmp_path / "masks/c3.nii.gz", scene(3, values=second)[1])
    assert ("never occur together" in get_faults(tmp_path)) == is_fault


PAIR = np.zeros((16, 16, 16), np.uint8)
PAIR[2:5, 6:10, 6:10], PAIR[11:14, 6:10, 6:10] = 1, 2


@pytest.mark.parametrize(
    ("names", "masks", "cases"),
    [
        (["kidney_left", "kidney_right"], [PAIR, PAIR[::-1], PAIR], ["c1"]),
        (["Parotid_L", "Parotid_R"], [PAIR[::-1]] * 2, ["c0", "c1"]),
        (["a", "b"], [PAIR, PAIR, PAIR[::-1], PAIR], ["c2"]),
        (["a", "b"], [PAIR[::-1]] * 3, []),
        (["LeftLung"], [PAIR % 2] * 3 + [PAIR[::-1] % 2], ["c3"]),
    ],
)
def test_swapped_sides_stop_training(tmp_path, names, masks, cases):
    labels = {"background": 0} | {name: value for value, name in enumerate(names, 1)}
    raw_dataset(
        tmp_path, [(scene(seed)[0], mask) for seed, mask in enumerate(masks)], labels=labels
    )
    assert [fault.case for fault in ibunet.check(tmp_path).faults] == cases


@pytest.mark.parametrize(
    ("name", "is_sided"),
    [("leftkidney", True), ("Niere_links", True), ("cleft", False), ("bright", False)],
)
def test_a_side_in_a_name(tmp_path, name, is_sided):
    raw_dataset(tmp_path, [scene(0, values=(1,))], labels={"background": 0, name: 1})
    assert bool(ibunet.plan(tmp_path).one_sided) == is_sided


def test_softer_signs_are_flagged_and_reviewed_first(model_folder, tmp_path):
    image, mask = scene(20)
    save(tmp_path / "in/usual.nii.gz", image + np.random.default_rng(0).normal(0, 25, image.shape))
    save(tmp_path / "in/cut.nii.gz", image[4:])
    model = ibunet.load(model_folder, device="cpu")
    ibunet.predict(model, tmp_path / "in", tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out/predictions.csv").open()))
    assert [(row["case"], row["flags"]) for row in rows[::2]] == [
        ("cut", "cut by the scan's edge"),
        ("usual", ""),
    ]
    assert float(rows[0]["confidence"]) > float(rows[-1]["confidence"])
    flags = find_label_flags(mask, {"100": 50.0, "2035": 0.0}, model.card)
    assert flags == {"100": ["volume above the training range"], "2035": ["structure missing"]}


def test_pet_in_bq_per_ml_is_pet_and_is_not_written_as_suv(tmp_path):
    write_kinds(tmp_path, ["pet in Bq/ml"] * 2)
    assert ibunet.plan(tmp_path).channels[0].modality == "PET"
    with pytest.raises(IbunetError, match="no SUVs"):
        ibunet.plan(tmp_path, suv_window=5)
    for modality in ("PET", None):
        with pytest.raises(IbunetError, match="as in Bq/ml"):
            ibunet.convert(tmp_path / "images/c0.nii.gz", tmp_path / "series", modality=modality)


@needs_public_data
def test_real_pet_is_recognised_in_any_unit():
    for path in sorted((PUBLIC / "sarcoma-pet/imagesTr").iterdir()):
        scan = ibunet.read_volume(path)
        for voxels in (scan.voxels, scan.voxels * 3000, np.rint(scan.voxels * 5000)):
            assert (
                ScanProfile.from_scan(as_scan(Volume(voxels, scan.affine))).channels[0].modality
                == "PET"
            )


@needs_public_data
@pytest.mark.parametrize("name", ["promise12", "lgg-flair"])
def test_each_site_accepts_every_other(name):
    survey = ibunet.check(PUBLIC / name / "cases.csv")
    assert not survey.faults and not any("duplicates" in text for text in survey.warnings)
    for site in {summary.case.site for summary in survey.cases}:
        plan = make_plan(survey.subset({s.case.name for s in survey.cases if s.case.site == site}))
        for each in (plan, plan.model_copy(update={"training_range": None})):
            assert not any(find_mismatches(summary.profile, each) for summary in survey.cases)
