"""DICOM through check, train, predict and evaluate."""

import csv
import json
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from dicoms import block, boxes, patient, write_export, write_rtstruct, write_series
from helpers import dice, narrow, plain_dataset, raw_dataset, run, save, scene
from pydicom import dcmread

import ibunet
from ibunet import IbunetError, Volume, read_volume
from ibunet.datasets.folds import patients
from ibunet.datasets.inputs import find_scans
from ibunet.datasets.layouts import open_dataset

CHOSEN = ["CTV", "GTV=gtv_1"]
SECRETS = ["quillfeather", "zebedee", "mrn7734", "19470823", "acc5512", "oddfellow", "nowhere"]
FOLDERS = ["QUILLFEATHER_Zebedeea", "MRN773401", "born 23.08.1947", "p3"]
OUTER, INNER = 1000, 64


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    root = tmp_path_factory.mktemp("export")
    return write_export(root, names=["GTV", "gtv", "GTV_1", "Gtv 1"], folders=FOLDERS)


@pytest.fixture(scope="module")
def trained(export, quick_recipe, tmp_path_factory):
    out, plan = tmp_path_factory.mktemp("m") / "model", ibunet.plan(export, structures=CHOSEN)
    options = {"plan": narrow(plan), "recipe": quick_recipe, "steps": 150, "device": "cpu"}
    ibunet.train(export, out, structures=CHOSEN, **options)
    return out


def sizes(survey):
    return [[case.voxels_of(label) for label in survey.labels.labels] for case in survey.cases]


def names(cases):
    return sorted(case.name for case in cases)


def table(folder):
    return list(csv.DictReader((folder / "predictions.csv").open(encoding="utf-8")))


def test_an_export_is_a_dataset_whose_nested_structures_stay_whole(export):
    survey = ibunet.check(export, structures=CHOSEN)
    assert not survey.faults and not survey.warnings
    assert [(c.modality, c.source) for c in survey.channels] == [("MR", "DICOM")]
    assert [(x.name, x.values) for x in survey.labels.labels] == [("CTV", (1, 3)), ("GTV", (2, 3))]
    assert sizes(survey) == [[OUTER, INNER]] * 4


def test_a_missing_structure_stops_training(export, tmp_path):
    faults = ibunet.check(export, structures=["gtv"]).faults
    assert [("lacks 'gtv'" in str(f), "'gtv=G" in str(f)) for f in faults] == [(True, True)] * 2
    assert len(ibunet.check(export).faults) == 4  # by default all names count
    result = run("train", export, "-o", tmp_path / "m", "--structure", "GTV", status=1)
    assert "2 faults" in result.output and not (tmp_path / "m").exists()
    survey = ibunet.check(export, structures=["CTV", "GTV=none"])
    assert sum("has no GTV" in warning for warning in survey.warnings) == 2


@pytest.mark.parametrize("format", ["nifti", "nrrd", "seg", "rtstruct"])
def test_every_format_holds_the_same_prediction(export, trained, tmp_path, format):
    masks = ibunet.predict(trained, export, tmp_path, format=format)
    assert sorted(path.name.split(".")[0] for path in masks.values()) == sorted(
        folder.split(".")[0] for folder in FOLDERS
    )
    series = export / "p3/study/scan"
    expected, found = ibunet.load(trained).assess(series), read_volume(masks["p3"], like=series)
    rows = {row["label"]: row for row in table(tmp_path) if row["case"] == "p3"}
    for ours, theirs in zip(expected.mask.segments, found.segments, strict=True):
        inside = np.isin(found.voxels, theirs.values)
        assert np.array_equal(inside, np.isin(expected.mask.voxels, ours.values))
        assert (theirs.name, theirs.algorithm) == (ours.name, f"ibunet {ibunet.__version__}")
        assert float(rows[ours.name]["volume_ml"]) == pytest.approx(inside.sum() / 1000)
    assert np.allclose([s.colour for s in found.segments], [(12, 200, 30), (13, 200, 30)], atol=1)
    for order in (CHOSEN, CHOSEN[::-1]):
        scores = ibunet.evaluate(tmp_path, export, structures=order)
        assert scores.cases["p3"]["CTV"].reference_voxels == OUTER
        assert scores.labels["CTV"].dice > 0.9 and scores.labels["GTV"].dice > 0.7
    alone = ibunet.evaluate(tmp_path, export, structures=CHOSEN[1])
    assert alone.labels["GTV"] == scores.labels["GTV"]


def test_nothing_that_is_kept_or_logged_tells_the_patient(export, tmp_path):
    data = shutil.copytree(export, tmp_path / "data")
    kept, chosen = tmp_path / "kept", ["--structure", CHOSEN[0], "--structure", CHOSEN[1]]
    narrow(ibunet.plan(data, structures=CHOSEN)).write(tmp_path / "plan.json")
    (tmp_path / "study.toml").write_text(
        f"dataset = 'data'\nstructures = {CHOSEN}\nsplit.folds = 2\n[[models]]\nname = 'a'\n"
        "steps = 1\nplan_changes.widths = [2, 2, 2]\n"
    )
    training = ["--steps", 2, "--folds", 2, "--plan", tmp_path / "plan.json"]
    predict = ["predict", kept / "model", data, "-o", tmp_path / "masks", "--format", "seg"]
    log = [
        run("check", data, *chosen, "--key", tmp_path / "key.csv"),
        run("check", data, status=1),
        run("train", data, "-o", kept / "model", *chosen, *training),
        run(*predict),
        run(*predict),
        run(*predict, "--no-flips", status=1),
        run("evaluate", tmp_path / "masks", data, *chosen, "--json", "--report", kept / "r.html"),
        run("study", tmp_path / "study.toml", "-o", kept / "study"),
    ]
    (mask,) = tmp_path.glob(f"masks/{FOLDERS[0]}.case-*.seg.dcm")
    mask.write_bytes(b"")
    next((data / FOLDERS[1] / "study/scan").iterdir()).write_bytes(b"")
    write_series(data / FOLDERS[2] / "study/more", boxes(0)[0], SeriesDescription="Quillfeather")
    log += [
        run("evaluate", tmp_path / "masks", data, *chosen, status=1),
        run("check", data, *chosen, "--series", "PET", status=1),
        run(*predict, "--overwrite", status=1),
    ]
    files = [path for path in kept.rglob("*") if path.is_file()]
    files.append(tmp_path / "masks/predictions.csv")
    texts = [result.output for result in log] + [str(path) for path in files]
    texts += [path.read_text("latin-1") for path in files]
    assert not [s for s in [*SECRETS, "23.08.1947"] for text in texts if s in text.lower()]
    key = {row["case"]: row["scan"] for row in csv.DictReader((tmp_path / "key.csv").open())}
    assert sorted(key) == sorted(ibunet.load(kept / "model").card.settings.cases)
    assert sorted(key.values()) == sorted(str(data / name / "study/scan") for name in FOLDERS)


def test_a_case_list_may_give_the_folder_or_the_pseudonym(export):
    (case,) = ibunet.check(export, cases=FOLDERS[:1], structures="CTV").cases
    assert case.case.name.startswith("case-")
    (again,) = ibunet.check(export, cases=[case.case.name], structures="CTV").cases
    assert again.digest == case.digest


def test_an_export_that_says_it_is_anonymous_keeps_its_names(tmp_path):
    tags = {"PatientName": "STS_1", "PatientID": "STS_1", "PatientIdentityRemoved": "YES"}
    write_series(tmp_path / "STS_1/ct", boxes(0)[0], **tags)
    assert names(open_dataset(tmp_path).cases) == ["STS_1"]


def test_structures_find_their_series_by_uid_in_one_flat_folder(tmp_path):
    for seed in range(3):
        visit = patient(seed)
        write_series(tmp_path, boxes(seed + 5)[0], np.eye(4), **visit)
        files = write_series(tmp_path, boxes(seed)[0], np.eye(4), **visit)
        parts = {"GTV": block((0, 4), (0, 4), (0, seed + 1))}
        write_rtstruct(tmp_path / f"RS{2 - seed}.dcm", files[0], parts, np.eye(4))
    survey = ibunet.check(tmp_path)
    assert not survey.faults and len(survey.cases) == 3
    for summary in survey.cases:
        scan, mask = summary.case.read()
        assert np.array_equal(scan.voxels[0], boxes(mask.sum().item() // 16 - 1)[0].astype(int))


def test_scans_of_one_patient_and_copies_share_a_fold(tmp_path):
    write_export(tmp_path, 3)
    files = write_series(tmp_path / "visit2/mr", boxes(7)[0], np.eye(4), "MR", **patient(1))
    write_rtstruct(tmp_path / "visit2/rs", files[0], {"CTV": block(*boxes(7)[1])}, np.eye(4))
    shutil.copytree(tmp_path / "p0", tmp_path / "export0")
    survey = ibunet.check(tmp_path, structures="CTV")
    assert not survey.faults
    assert patients(survey.cases) == [["export0", "p0"], ["p1", "visit2"], ["p2"]]


def test_lone_scans_lone_masks_and_two_structure_sets_are_faults(tmp_path):
    write_export(tmp_path, 5)
    shutil.rmtree(tmp_path / "p0/study/plan")
    shutil.rmtree(tmp_path / "p1/study/scan")
    shutil.copy(tmp_path / "p2/study/plan/RS.dcm", tmp_path / "p2/old.dcm")
    (tmp_path / "p3/study/plan/RS.dcm").write_bytes(b"")
    write_series(tmp_path / "p4/diagnostic", boxes(9)[0], **patient(4))  # needs no mask
    survey = ibunet.check(tmp_path, structures="CTV")
    assert names(summary.case for summary in survey.cases) == ["p4_study"]
    causes = ["has no mask", "has no scan", "Several files hold", "damaged", "has no mask"]
    assert [c in f.found for c, f in zip(causes, survey.faults, strict=True)] == [True] * 5


def pet_ct(root, count=2):
    for seed in range(count):
        (image, outer, _), visit = boxes(seed), patient(seed)
        ct = write_series(root / f"p{seed}/ct", image - 300, np.eye(4), **visit)
        coarse = np.diag([2.0, 2, 2, 1])
        pet = {"Units": "GML", "RescaleSlope": 0.04, **visit}
        write_series(root / f"p{seed}/pet", image[::2, ::2, ::2], coarse, "PT", **pet)
        write_rtstruct(root / f"p{seed}/rs", ct[0], {"GTV": block(*outer)}, np.eye(4))
    return root


def test_series_choose_the_channels(tmp_path):
    pet_ct(tmp_path)
    for series, modalities, size in [
        (None, ["CT"], OUTER),
        ("ct,pet", ["CT", "PET"], OUTER),
        ("PET", ["PET"], OUTER // 8),
    ]:
        survey = ibunet.check(tmp_path, series=series)
        assert [channel.modality for channel in survey.channels] == modalities
        assert sizes(survey) == [[size]] * 2
        scans = find_scans([tmp_path], None, survey.channels)  # as a model of them would
        assert [[s.modality for s in case.images] for case in scans] == [modalities] * 2
        assert names(scans) == names(s.case for s in survey.cases) == ["p0", "p1"]
    shutil.rmtree(tmp_path / "p1/pet")
    (fault,) = ibunet.check(tmp_path, series="CT,PET").faults
    assert fault.case == "p1" and "'PET' is not among" in fault.found


def test_an_suv_window_is_a_normalisation(tmp_path, dataset):
    pet_ct(tmp_path / "data")
    options = {"series": "CT,PET", "suv_window": 5, "steps": 1, "device": "cpu"}
    plan = narrow(ibunet.plan(tmp_path / "data", series="CT,PET"))
    model = ibunet.train(tmp_path / "data", tmp_path / "model", plan=plan, **options)
    assert [channel.normalization for channel in model.plan.channels] == ["ct", "suv_window"]
    scan = open_dataset(tmp_path / "data").cases[0].scan()
    suv = np.random.default_rng(0).uniform(0, 10, scan.shape)

    def shares(pet):
        return model.predict_probabilities(Volume([scan.voxels[0], pet], scan.affine))[1].voxels

    assert np.array_equal(shares(suv), shares(np.minimum(suv, 5)))
    assert not np.allclose(shares(suv), shares(suv / 2))
    for modality, cause in ((None, "no PET channel"), ("PET", "no SUVs")):
        with pytest.raises(IbunetError, match=cause):
            ibunet.plan(dataset, modality=modality, suv_window=10)


def test_dicom_goes_wherever_a_scan_or_a_mask_does(tmp_path):
    source, rows = write_export(tmp_path / "export", 2), ["image,mask,case"]
    expected = [case.digest for case in ibunet.check(source, structures="GTV").cases]
    for name in ("p0", "p1"):
        scan, rs = source / name / "study/scan", source / name / "study/plan/RS.dcm"
        rows += [f"export/{name}/study/scan,export/{name}/study/plan/RS.dcm,{name}"]
        for folder in ("a/images/{}", "c/{}/mr", "d/images/{}", "e/{}"):
            shutil.copytree(scan, tmp_path / folder.format(name))
        ibunet.convert(scan, tmp_path / f"b/images/{name}.nii.gz")
        masks = ["a/masks/{}.nii.gz", "b/masks/{}.rtstruct.dcm", "c/{0}/Segmentation.seg.nrrd"]
        for mask in (*masks, "d/masks/x{}.seg.dcm", "e/{}_seg.nrrd"):
            ibunet.convert(rs, tmp_path / mask.format(name), like=scan, structures="GTV")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    for layout in (*"abcde", "table.csv"):
        survey = ibunet.check(tmp_path / layout, structures="GTV" if "." in layout else None)
        assert not survey.faults, layout
        assert [case.digest for case in survey.cases] == expected
        assert names(s.case for s in survey.cases) == ["p0", "p1"]
        assert [label.name for label in survey.labels.labels] == ["GTV"]


def test_dataset_json_chooses_the_structures(tmp_path):
    labels = {"background": 0, "gtv": 7}
    (write_export(tmp_path, 2) / "dataset.json").write_text(json.dumps({"labels": labels}))
    assert [case.counts for case in ibunet.check(tmp_path).cases] == [{7: INNER}] * 2


def test_converted_masks_that_number_their_structures_differently(tmp_path):
    for seed, order in enumerate([("liver", "spleen"), ("spleen", "liver")]):
        image = save(tmp_path / f"images/c{seed}.nii.gz", boxes(seed)[0])
        ct = write_series(tmp_path / f".ct{seed}", boxes(seed)[0], np.eye(4))[0]
        parts = {"liver": block((0, 5), (0, 5), (0, 2)), "spleen": block((8, 12), (8, 12), (0, 1))}
        rs = write_rtstruct(tmp_path / ".rs.dcm", ct, {n: parts[n] for n in order}, np.eye(4))
        ibunet.convert(rs, tmp_path / f"masks/c{seed}.nii.gz", like=image)
    with pytest.raises(IbunetError, match="masks disagree"):
        ibunet.check(tmp_path)
    assert sizes(ibunet.check(tmp_path, structures=["spleen", "liver"])) == [[16, 50]] * 2


def test_values_are_never_guessed_for_names(tmp_path):
    root = write_export(tmp_path / "export", 1)
    mask = read_volume(root / "p0/study/plan", like=root / "p0/study/scan", structures="GTV")
    save(tmp_path / "plain/p0.nii.gz", mask.voxels)
    for pair in ((tmp_path / "plain", root), (root, tmp_path / "plain")):
        with pytest.raises(IbunetError, match="in order with --structure"):
            ibunet.evaluate(*pair)
        assert ibunet.evaluate(*pair, structures="GTV").labels["GTV"].dice == 1


@pytest.mark.parametrize("ending", [".seg.dcm", ".rtstruct.dcm", ".seg.nrrd"])
def test_scores_are_those_of_the_same_masks_as_nifti(tmp_path, ending):
    reference = np.zeros((16, 16, 64), np.uint8)
    reference[3:13, 3:13, 3:13] = 1
    predicted = reference.copy()
    predicted[6:10, 6:10, 50:53] = 1
    segments = (ibunet.Segment("GTV", (1,)),)
    for at, mask in enumerate([predicted, reference * 0]):
        scan = write_series(tmp_path / f"data/c{at}/ct", reference, np.eye(4), **patient(at))[0]
        for path, voxels in ((f"data/c{at}/truth", reference), (f"masks/c{at}", mask)):
            volume = Volume(voxels, np.eye(4), segments=segments)
            ibunet.write_volume(volume, tmp_path / f"{path}{ending}", like=scan)
    scores = ibunet.evaluate(tmp_path / "masks", tmp_path / "data").cases
    assert scores["c0"]["GTV"].hd95 == pytest.approx(39)
    assert scores["c1"]["GTV"].hd95 == pytest.approx(np.linalg.norm(reference.shape))
    files = tmp_path / f"masks/c0{ending}", tmp_path / f"data/c0/truth{ending}"
    if "rtstruct" not in ending:
        assert ibunet.evaluate(*files).mean.hd95 == pytest.approx(39)
    if ending.endswith(".dcm"):  # found by its series, whatever its name
        files[0].rename(tmp_path / "masks/1.2.3.dcm")
        assert ibunet.evaluate(tmp_path / "masks", tmp_path / "data").cases == scores
    (tmp_path / f"masks/c1{ending}").unlink()
    with pytest.raises(IbunetError, match="have no prediction: c1"):
        ibunet.evaluate(tmp_path / "masks", tmp_path / "data")


def test_damaged_and_doubtful_series_do_not_stop_the_others(trained, tmp_path):
    root = write_export(tmp_path / "in", 4)
    file = next((root / "p1/study/scan").iterdir())
    file.write_bytes(file.read_bytes()[:-100])
    shutil.rmtree(root / "p2/study/plan")
    frame = {"FrameOfReferenceUID": dcmread(next(root.glob("p2/*/scan/*"))).FrameOfReferenceUID}
    write_series(root / "p2/study/t1", boxes(0)[0], np.eye(4), "MR", **patient(2) | frame)
    result = run("predict", trained, root, "-o", tmp_path / "out", "--format", "rtstruct", status=1)
    assert file.name in result.output and "several series" in result.output
    assert sorted(p.name[:2] for p in (tmp_path / "out").glob("*.dcm")) == ["p0", "p3"]
    assert {row["case"] for row in table(tmp_path / "out")} == {"p0", "p3"}


def test_each_way_to_give_series_to_predict(trained, tmp_path):
    root, channels = write_export(tmp_path, 2), ibunet.load(trained).plan.channels
    for paths, expected in [
        (["p0"], ["p0"]),
        (["p0", "p1"], ["p0", "p1"]),
        (["p0/study/scan", "p1/study/scan"], ["p0", "p1"]),
        (["p0/study/scan"], ["scan"]),
        (sorted(root.glob("p0/study/scan/*")), ["scan"]),
    ]:
        assert names(find_scans([root / path for path in paths], None, channels)) == expected


def test_another_modality_is_named_and_dicom_out_needs_dicom_in(trained, tmp_path):
    write_series(tmp_path / "ct", boxes(0)[0], np.eye(4))
    with pytest.raises(IbunetError, match="is CT, but MR is expected"):
        ibunet.predict(trained, tmp_path / "ct", tmp_path / "out")
    with pytest.raises(IbunetError, match="refers to a DICOM series"):
        ibunet.predict(trained, plain_dataset(tmp_path / "plain"), tmp_path / "o", format="seg")
    with pytest.raises(IbunetError, match="holds input scans"):
        ibunet.predict(trained, tmp_path / "ct", tmp_path / "ct")


def test_predictions_within_an_export_never_become_its_labels(trained, tmp_path):
    root = write_export(tmp_path, 2)
    shutil.rmtree(root / "p1/study/plan")
    for _ in range(2):
        ibunet.predict(trained, root, root / "out", format="rtstruct", overwrite=True)
    survey = ibunet.check(root, structures=CHOSEN)
    assert sizes(survey) == [[OUTER, INNER]]
    assert [(fault.case, fault.found) for fault in survey.faults] == [
        ("p1", "This scan has no mask.")
    ]


def test_one_scan_in_any_slice_direction_gives_one_mask(trained, tmp_path):
    model, image = ibunet.load(trained), boxes(6)[0].astype(np.int16)
    expected = model.predict(Volume(image, np.eye(4))).voxels
    sagittal = np.array([[0, 0, 1, 0], [-1, 0, 0, 15], [0, -1, 0, 15], [0, 0, 0, 1.0]])
    write_series(tmp_path / "s", image.transpose(1, 2, 0)[::-1, ::-1], sagittal, "MR")
    ibunet.write_volume(model.predict(tmp_path / "s"), tmp_path / "a.rtstruct.dcm")
    found = read_volume(tmp_path / "a.rtstruct.dcm", like=Volume(image, np.eye(4)))
    assert np.array_equal(found.voxels, expected) and dice(found.voxels > 0, image > 150) > 0.9


def test_explain_takes_a_series_and_its_structures(export, trained, tmp_path):
    study = export / FOLDERS[0] / "study"
    pictures = ibunet.explain(trained, study / "scan", tmp_path, reference=study / "plan/RS.dcm")
    assert pictures["contours"].stat().st_size > 10_000


def test_a_prediction_under_another_name_is_not_scored_as_empty(tmp_path):
    truth, ours = write_export(tmp_path / "truth", 1), tmp_path / "ours/p0.dcm"
    ct, (_, outer, inner) = next(truth.glob("p0/study/scan/*")), boxes(0)
    write_rtstruct(ours, ct, {"CTV": block(*outer), "tumour": block(*inner)}, np.eye(4))
    with pytest.raises(IbunetError, match="'GTV=tumour'"):
        ibunet.evaluate(ours.parent, truth, structures=["CTV", "GTV"])
    assert ibunet.evaluate(ours.parent, truth, structures=["CTV", "GTV=tumour"]).mean.dice == 1
    write_rtstruct(ours, ct, {"CTV": block(*outer)}, np.eye(4))
    scores = ibunet.evaluate(ours.parent, truth, structures=["CTV", "GTV"])
    assert scores.labels["GTV"].empty_prediction == 1


def test_channels_of_one_modality_are_never_guessed(tmp_path):
    visit = patient()
    for title in ("t2_tse_tra", "ep2d_diff_ADC"):
        write_series(tmp_path / title, boxes(0)[0], None, "MR", SeriesDescription=title, **visit)

    def found(*titles):
        channels = [SimpleNamespace(name=title, modality="MR") for title in titles]
        (case,) = find_scans([tmp_path], None, channels)
        return case.fault or [series.description[-3:] for series in case.images]

    assert found("T2", "ADC") == ["tra", "ADC"] and found("ADC", "T2") == ["ADC", "tra"]
    assert "'DWI' is not among" in str(found("T2", "DWI"))
    assert "'0' is not among" in str(found("0", "1"))


def test_a_prediction_that_numbers_the_declared_labels_differently(tmp_path):
    root, (_, mask) = raw_dataset(tmp_path / "raw", [scene(0)]), scene(0)
    segments = (ibunet.Segment("core", (1,)), ibunet.Segment("shell", (2,)))
    swapped = Volume(np.array([0, 2, 1])[mask], np.eye(4), segments=segments)
    ibunet.write_volume(swapped, tmp_path / "masks/c0.nii.gz")
    assert ibunet.evaluate(tmp_path / "masks", root).mean.dice == 1
    assert ibunet.evaluate(tmp_path / "masks", root, structures=["shell", "core"]).mean.dice == 1


def test_a_stopped_run_resumes_unless_a_contour_was_edited(tmp_path):
    root = write_export(tmp_path / "data", 2)
    plan = narrow(ibunet.plan(root, structures=CHOSEN))
    options = {"structures": CHOSEN, "plan": plan, "steps": 4, "device": "cpu"}
    options["cache"] = tmp_path / "cache"

    def stop(state):
        if state.task == "Training" and state.done == 1:
            signal.raise_signal(signal.SIGTERM)

    def weights(name):
        ibunet.train(root, tmp_path / name, **options)
        return (tmp_path / name / "weights.safetensors").read_bytes()

    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        ibunet.train(root, tmp_path / "stopped", progress=stop, **options)
    signal.signal(signal.SIGTERM, usual)
    assert (tmp_path / "stopped/checkpoint.safetensors").exists()
    assert (whole := weights("whole")) == weights("stopped")
    parts = {"CTV": block(*boxes(0)[1]), "GTV": block((7, 9), (7, 9), (7, 9))}
    write_rtstruct(root / "p0/study/plan/RS.dcm", next(root.glob("p0/*/scan/*")), parts, np.eye(4))
    with pytest.raises(IbunetError, match="differs in data"):
        weights("stopped")
    assert weights("edited") != whole


def test_names_from_dicom_keep_their_sides_and_stay_text(tmp_path):
    root, hostile = tmp_path / "data", "=1+1<script>"
    write_export(root, 2, names=[hostile] * 2, folders=["=2+2", "<b>"])
    assert "Parotid_L" in ibunet.check(root, structures=["Parotid_L=CTV"]).one_sided
    scores = ibunet.evaluate(root, root, structures={hostile: []}, report=tmp_path / "r.html")
    scores.write_csv(tmp_path / "s.csv")
    assert f"'=2+2,'{hostile}," in (tmp_path / "s.csv").read_text()
    assert "&lt;b&gt;" in (page := (tmp_path / "r.html").read_text("utf-8"))
    assert "1<script>" not in page and "<b><" not in page


@pytest.mark.parametrize("format", ["nifti", "rtstruct"])
def test_a_mask_with_a_pseudonym_finds_a_reference_of_its_folders_name(
    export, trained, tmp_path, format
):
    study = export / FOLDERS[1] / "study"
    reference = tmp_path / f"truth/{FOLDERS[1]}.nii.gz"
    ibunet.convert(study / "plan", reference, like=study / "scan", structures="CTV")
    ibunet.predict(trained, export, tmp_path / "masks", format=format)
    assert ibunet.evaluate(tmp_path / "masks", reference.parent, structures="CTV").mean.dice > 0.9
