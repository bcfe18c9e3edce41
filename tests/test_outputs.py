"""Users' files in output directories, resuming `predict`, and inputs that must not be skipped."""

import csv
import shutil
import signal
import subprocess
import sys
import textwrap

import nibabel as nib
import numpy as np
import pytest
from dicoms import write_series
from helpers import plain_dataset, run, save, scene, train_small

import ibunet
from ibunet import IbunetError, IbunetWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")


@pytest.fixture(scope="module")
def model(model_folder):
    return ibunet.load(model_folder, device="cpu")


@pytest.fixture(scope="module")
def other_model(dataset, tmp_path_factory):
    return train_small(dataset, tmp_path_factory.mktemp("other") / "model")


@pytest.fixture
def scans(dataset, tmp_path):
    return shutil.copytree(dataset / "images", tmp_path / "scans")


def read_rows(directory):
    with (directory / "predictions.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def get_inodes(directory):
    return {path.name: path.stat().st_ino for path in directory.glob("*.gz")}


def assert_table_is_true(directory):
    rows = read_rows(directory)
    assert sorted(row["mask"] for row in rows) == sorted([*get_inodes(directory)] * 2)
    for row in rows:
        voxels = ibunet.read_volume(directory / row["mask"]).voxels
        assert float(row["volume_ml"]) == pytest.approx((voxels == int(row["value"])).sum() / 1000)


def edit_mask(path):
    image = nib.load(path)
    voxels = np.asarray(image.dataobj).copy()
    voxels[:2] = 100
    nib.Nifti1Image(voxels, image.affine, image.header).to_filename(path)
    return path.read_bytes()


def test_a_rerun_predicts_only_new_changed_and_deleted_cases(model, scans, tmp_path):
    out = tmp_path / "out"
    ibunet.predict(model, scans, out)
    inodes = get_inodes(out)
    save(scans / "new.nii.gz", scene(7)[0])
    save(scans / "c1.nii.gz", scene(8)[0])
    (scans / "c2.nii.gz").touch()
    (out / "c3.nii.gz").rename(tmp_path / "kept.nii.gz")
    assert len(ibunet.predict(model, scans, out)) == 5
    unchanged = {name for name, inode in get_inodes(out).items() if inodes.get(name) == inode}
    assert unchanged == {"c0.nii.gz", "c2.nii.gz"}
    assert np.array_equal(
        ibunet.read_volume(out / "c1.nii.gz").voxels, model.predict(scans / "c1.nii.gz").voxels
    )
    assert_table_is_true(out)
    (out / "new.nii.gz").unlink()
    ibunet.predict(model, scans, out, cases=["c0"])
    assert_table_is_true(out)


def test_an_edited_mask_is_never_replaced(model, other_model, scans, tmp_path):
    out = tmp_path / "out"
    ibunet.predict(model, scans, out)
    edited = edit_mask(out / "c1.nii.gz")
    ibunet.predict(model, scans, out)
    assert {row["case"] for row in read_rows(out) if "edited" in row["flags"]} == {"c1"}
    inodes = get_inodes(out)
    with pytest.raises(IbunetError, match=r"Case c1.*was edited"):
        ibunet.predict(other_model, scans, out, overwrite=True)
    assert (out / "c1.nii.gz").read_bytes() == edited and get_inodes(out)["c0.nii.gz"] != inodes[
        "c0.nii.gz"
    ]
    assert_table_is_true(out)


def test_a_mask_that_is_saved_during_the_run_is_not_replaced(model, scans, tmp_path):
    def save_own_mask(event):
        if event.done == 0:
            save(tmp_path / "out/c2.nii.gz", scene(2)[1])

    with pytest.raises(IbunetError, match=r"Case c2.*not replaced"):
        ibunet.predict(model, scans, tmp_path / "out", progress=save_own_mask)
    assert np.array_equal(ibunet.read_volume(tmp_path / "out/c2.nii.gz").voxels, scene(2)[1])


def test_another_model_needs_overwrite_and_leaves_no_stale_probabilities(
    model, other_model, scans, tmp_path
):
    out = tmp_path / "out"
    ibunet.predict(model, scans, out)
    ibunet.predict(model, scans, out, probabilities=True)
    ibunet.predict(model, scans, out)
    assert len(get_inodes(out / "probabilities")) == 4
    with pytest.raises(IbunetError, match="--overwrite"):
        ibunet.predict(other_model, scans, out)
    ibunet.predict(other_model, scans, out, overwrite=True)
    assert not get_inodes(out / "probabilities")
    assert_table_is_true(out)


def test_a_reviewers_columns_survive_a_new_prediction(model, other_model, scans, tmp_path):
    out = tmp_path / "out"
    ibunet.predict(model, scans, out)
    header, *lines = (out / "predictions.csv").read_text().splitlines()
    (out / "predictions.csv").write_text(
        "\n".join([f"note,{header}", *(f"ok {x[:2]},{x}" for x in lines)])
    )
    ibunet.predict(other_model, scans, out, overwrite=True)
    assert all(row["note"] == f"ok {row['case']}" for row in read_rows(out))
    assert_table_is_true(out)


def test_hidden_files_of_the_user_stay(model, dataset, tmp_path):
    names = [".lock", ".jobs/submit.sh", ".jobs/0123abcd/notes.txt", ".partial-draft.nii.gz"]
    for path in (tmp_path / directory / name for directory in ("out", "model") for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    ibunet.predict(model, dataset, tmp_path / "out")
    train_small(dataset, tmp_path / "model")
    assert {(tmp_path / d / name).read_text() for d in ("out", "model") for name in names} == {
        "mine"
    }


def run_script(code, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs SIGKILL and RLIMIT_FSIZE")
def test_a_full_disk_and_kill_9_leave_a_run_that_resumes(model, model_folder, scans, tmp_path):
    code = """
        import os, pathlib, resource, signal, sys, ibunet
        model, scans, out = ibunet.load(sys.argv[1], device="cpu"), *sys.argv[2:]
        model.predict(f"{scans}/c0.nii.gz")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20000, limits[1]))
        try:
            ibunet.predict(model, scans, out, probabilities=True)
        except ibunet.IbunetError as error:
            print(error, flush=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        replace = pathlib.Path.replace
        def replace_or_die(source, target):
            if target.name == "c2.nii.gz":
                os.kill(os.getpid(), 9)
            return replace(source, target)
        pathlib.Path.replace = replace_or_die
        ibunet.predict(model, scans, out)
    """
    out = tmp_path / "out"
    result = run_script(code, model_folder, scans, out)
    assert result.returncode == -signal.SIGKILL and result.stdout.count("cannot be written") == 4
    inodes = {name: inode for name, inode in get_inodes(out).items() if name[0] != "."}
    assert sorted(inodes) == ["c0.nii.gz", "c1.nii.gz"]
    ibunet.predict(model, scans, out)
    assert inodes.items() < get_inodes(out).items() and not list(out.glob(".partial*"))
    assert_table_is_true(out)


@pytest.mark.parametrize(
    "name", ["out.nii.gz", "scores.csv", "report.html", "figures/contours.png"]
)
def test_single_outputs_are_replaced_only_while_unedited(model_folder, dataset, tmp_path, name):
    path, masks, scan = tmp_path / name, dataset / "masks", dataset / "images/c0.nii.gz"
    command = {
        ".gz": ["convert", scan, path, "--overwrite"],
        ".csv": ["evaluate", masks, masks, "-o", path],
        ".html": ["evaluate", masks / "c0.nii.gz", masks / "c0.nii.gz", "--report", path],
        ".png": ["explain", model_folder, scan, "-o", path.parent, "--overwrite"],
    }[path.suffix]
    run(*command)
    if path.suffix != ".png":  # drawing is slow, and test_explain.py replaces pictures
        run(*command)
    edited = path.read_bytes() + b"\n"
    path.write_bytes(edited)
    assert "was edited" in run(*command, status=1).stderr and path.read_bytes() == edited
    assert not list(tmp_path.rglob(".*"))


def test_a_study_keeps_edited_tables_and_those_without_a_record(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("ibunet.studies.folder.write_report", lambda *_: None)
    study = f"dataset = '{dataset}'\nsplit.sizes = 3\n[[models]]\nname = 'a'\nsteps = 1\n"
    (tmp_path / "s.toml").write_text(f"{study}plan_changes.widths = [2, 2, 2]\n")
    command, out = ["study", tmp_path / "s.toml", "-o", tmp_path / "out"], tmp_path / "out"
    run(*command)
    (out / "tables.md").write_text("mine")
    assert "was edited" in run(*command, status=1).stderr
    shutil.rmtree(out / ".ibunet")
    run(*command)
    assert (out / "superseded/tables.md").read_text() == "mine" != (out / "tables.md").read_text()


def test_a_teachers_mask_that_was_corrected_stays(dataset, tmp_path):
    unlabelled = save(tmp_path / "more/a.nii.gz", scene(9)[0]).parent
    save(unlabelled / "b.nii.gz", scene(10)[0])
    edited = {}

    def edit_first_mask(event):
        if event.task == "Training with unlabelled scans" and not edited:
            path = min((tmp_path / "model/teacher/masks").iterdir())
            edited[path] = edit_mask(path)

    with pytest.warns(IbunetWarning, match="has edited or added files"):
        train_small(dataset, tmp_path / "model", unlabelled=unlabelled, progress=edit_first_mask)
    kept = filter(lambda path: path.is_file(), (tmp_path / "model/teacher").rglob("*"))
    assert {path: path.read_bytes() for path in kept} == edited


def test_every_scan_below_a_directory_is_predicted_or_named(model, tmp_path):
    root, image = tmp_path / "in", scene(5)[0]
    for name in ("a.nii.gz", "site2/a.nii.gz", "site2/a_seg.nii.gz", "site2/masks/a.nii.gz"):
        save(root / name, image)
    nib.Nifti1Pair(image, np.eye(4)).to_filename(root / "c.img")
    write_series(root / "site3/p1/mr", image, np.eye(4), "MR")
    for _ in range(2):  # the second run must not take the first one's masks for scans
        masks = ibunet.predict(model, root, root / "results")
        assert sorted(masks) == ["a", "c", "site2_a", "site3_p1"]
    nib.MGHImage(image, np.eye(4)).to_filename(root / "d.mgz")
    with pytest.raises(IbunetError, match=r"d\.mgz: This format cannot be read"):
        ibunet.predict(model, root, root / "results")


def test_volumes_outside_a_datasets_layout_are_named(model, tmp_path):
    root = plain_dataset(tmp_path / "data", 1)
    for name in ("images/site2/b.nii.gz", "imagesTs/c.nii.gz", "scribbles/c0.nii.gz"):
        save(root / name, scene(5)[0])
    with pytest.warns(IbunetWarning, match="scribbles are not part of the dataset"):
        assert sorted(ibunet.predict(model, root, tmp_path / "out")) == ["c", "c0", "site2_b"]
