"""Identifiers stay out of models and reports, and one patient stays in one fold."""

import re

import numpy as np
import pytest
from dicoms import block, boxes, patient, write_export, write_rtstruct, write_series
from helpers import plain_dataset, save, scene, train_small

import ibunet
from ibunet.datasets.folds import patients
from ibunet.volumes.identifiers import is_neutral_name

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")


def write_table(root, header, *columns):
    rows = [
        ",".join([*cells, f"images/c{n}.nii.gz", f"masks/c{n}.nii.gz"])
        for n, cells in enumerate(zip(*columns, strict=True))
    ]
    (root / "cases.csv").write_text("\n".join([f"{header},image,mask", *rows]), encoding="utf-8")
    return root / "cases.csv"


def read_published_text(model, dataset, root):
    """Return all text of a model, its predictions' table, and reports on them."""
    masks = root / "predicted"
    ibunet.predict(model, dataset, masks)
    scores = ibunet.evaluate(masks, dataset, report=root / "report.html")
    files = [*(root / "model").glob("*.*[nv]"), masks / "predictions.csv"]
    report = re.sub(r'"data:[^"]*"', "", (root / "report.html").read_text("utf-8"))
    texts = [path.read_text("utf-8") for path in files]
    return " ".join([*texts, report, *scores.cases, *ibunet.evaluate(masks, masks).cases])


@pytest.mark.parametrize("name", ["p0", "Case_012", "sub-01_ses-02", "prostate 7", "MR_T1", "a"])
def test_neutral_names(name):
    assert is_neutral_name(name)


@pytest.mark.parametrize(
    "name", ["Li", "A.H.", "Иванов", "李", "7734012", "1947", "23.08.47", "3aug47", "p1 Ng"]
)
def test_every_other_name_may_identify(name):
    assert not is_neutral_name(name)


def test_directory_names_in_any_spelling_are_pseudonymised(tmp_path):
    names = ["Kwillfedder", "Зебеди", "23.08.47", "p3"]
    data = write_export(tmp_path / "export", folders=names)
    text = read_published_text(train_small(data, tmp_path / "model", folds=2), data, tmp_path)
    assert [name for name in names if name in text] == ["p3"]
    assert len(ibunet.check(data, cases=names[:2]).cases) == 2


NAMES = ["Anna Huber", "Ben Maier", "Cem Yilmaz", "Dora Novak"]


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("ID,Name", [["S1", "S2", "S3", "S4"], NAMES]),
        ("Name", [NAMES]),
        ("ID", [["7734011", "7734012", "7734013", "7734014"]]),
        ("case,MRN", [[f"0773401{n}_a" for n in range(4)], [f"773401{n}" for n in range(4)]]),
        ("case,Patient's Name", [["Huber_A", "Mayer_B", "Yılmaz_C", "Nowak_D"], NAMES]),  # noqa: RUF001
    ],
)
def test_identifiers_of_a_table_are_pseudonymised(tmp_path, header, columns):
    table = write_table(plain_dataset(tmp_path / "data"), header, *columns)
    text = read_published_text(train_small(table, tmp_path / "model", folds=2), table, tmp_path)
    assert not [word for word in ("Huber", "Maier", "Mayer", "Nowak", "773401") if word in text]


def test_a_case_column_keeps_the_names_that_the_user_chose(tmp_path):
    names = ["BraTS_00012", "BraTS_00013"]
    table = write_table(plain_dataset(tmp_path, 2), "case,patient", names, ["p1", "p2"])
    assert [summary.case.name for summary in ibunet.check(table).cases] == names


@pytest.mark.parametrize(
    "heading",
    [
        "participant_id",
        "MRN",
        "Patient No",
        "Pat.-Nr.",
        "Patientennummer",
        "SubjectID",
        "PID",
        "ID",
        "Name",
        "Medical Record Number",
    ],
)
def test_any_patient_heading_groups_cases(tmp_path, heading):
    columns = ["c0", "c1", "c2", "c3"], ["0012", "7", "12.0", "n/a"]
    table = write_table(plain_dataset(tmp_path), f"case,{heading}", *columns)
    assert patients(ibunet.check(table).cases) == [["c0", "c2"], ["c1"], ["c3"]]


@pytest.mark.parametrize("heading", ["patient_age", "PatientSex", "patient weight", "path"])
def test_attributes_of_a_patient_group_nothing(tmp_path, heading):
    table = write_table(plain_dataset(tmp_path, 2), heading, ["50", "50"])
    assert len(patients(ibunet.check(table).cases)) == 2


@pytest.mark.parametrize(
    "tags",
    [
        {"PatientID": "mrn-0773400", "PatientName": ""},
        {"PatientID": "other hospital 5"},
        {"PatientID": "", "PatientName": "ZEBEDEEA^QUILLFEATHER"},
        {"PatientID": "5", "PatientName": "", "OtherPatientIDs": "MRN773400"},
    ],
)
def test_any_dicom_identity_groups_cases(tmp_path, tags):
    write_export(tmp_path, 2)
    files = write_series(tmp_path / "p2/mr", boxes(7)[0], np.eye(4), "MR", **patient(0) | tags)
    write_rtstruct(tmp_path / "p2/rs", files[0], {"CTV": block(*boxes(7)[1])}, np.eye(4))
    assert patients(ibunet.check(tmp_path, structures="CTV").cases) == [["p0", "p2"], ["p1"]]


def test_a_subject_prefix_groups_files(tmp_path):
    names = ["sub-01_ses-1", "sub-01_ses-2", "sub-02_ses-1"]
    for seed, name in enumerate(names):
        for directory, voxels in zip(("images", "masks"), scene(seed), strict=True):
            save(tmp_path / directory / f"{name}.nii.gz", voxels)
    assert patients(ibunet.check(tmp_path).cases) == [names[:2], names[2:]]
