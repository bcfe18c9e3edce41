"""Studies from end to end, at toy size."""

import csv

import numpy as np
import pytest
import torch
from bs4 import BeautifulSoup
from helpers import plain_dataset, raw_dataset, run, save, scene, stored_as, train_small
from scipy.ndimage import gaussian_filter

import ibunet
from ibunet import IbunetError
from ibunet.comparisons.trials import CORRUPTIONS
from ibunet.recipes import RECIPES
from ibunet.studies.corruptions import corrupt
from ibunet.studies.design import Corruptions, examples, read_design
from ibunet.studies.splits import divide, read_cases
from ibunet.training import lessons, trainee

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")
THIN = "[training]\nsteps = 2\nplan_changes.widths = [8, 8, 8]\n"
PAIR = '[[models]]\nname = "plain"\nib = false\n[[models]]\nname = "block"\n'
LISTS = '[split]\ntrain = "train.txt"\n'


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(trainee, "draw_curve", lambda *_: None)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("ibunet.studies.folder.write_report", lambda *_: None)


@pytest.fixture
def work(monkeypatch):
    """Counts the networks that are trained and the scans that are predicted."""
    counts, step, segment = {"trained": 0, "predicted": 0}, lessons.Step, ibunet.Model.segment

    def counted(name, function):
        def call(*arguments, **options):
            counts[name] += 1
            return function(*arguments, **options)

        return call

    monkeypatch.setattr(lessons, "Step", counted("trained", step))
    monkeypatch.setattr(ibunet.Model, "segment", counted("predicted", segment))
    return counts


@pytest.fixture
def study(tmp_path):
    """Writes a study of four cases, of which `train.txt` has two."""
    plain_dataset(tmp_path / "data")
    (tmp_path / "train.txt").write_text("c0\nc1\n")

    def write(text=LISTS, models=PAIR, top='dataset = "data"'):
        (tmp_path / "s.toml").write_text(f"{top}\n{text}\n{THIN}{models}")
        return tmp_path / "s.toml", tmp_path / "out"

    return write


def table(path, rows, header="case,image,mask,patient,site"):
    lines = [
        f"{name},data/images/c{at}.nii.gz,data/masks/c{at}.nii.gz,{rest}" for name, at, rest in rows
    ]
    path.write_text("\n".join([header, *lines]))


def scores(out):
    return list(csv.DictReader((out / "scores.csv").read_text().splitlines()))


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    """Toy data under the names that the examples use."""
    root = tmp_path_factory.mktemp("public")
    raw_dataset(root / "Task04_Hippocampus", [scene(seed, (12, 12, 12)) for seed in range(26)])
    spleens = [scene(seed, (12, 12, 12), values=(1,)) for seed in range(18)]
    raw_dataset(root / "Task09_Spleen", spleens, labels={"background": 0, "spleen": 1})
    organs = {"background": 0, "liver": 1, "spleen": 2}
    raw_dataset(root / "amos22", [scene(seed) for seed in (40, 41, 42)], labels=organs)
    for seed in range(10):
        image, mask = scene(seed, values=(1,))
        for voxels, tag in ((image, ""), (mask, "_segmentation")):
            ibunet.write_volume(
                ibunet.Volume(voxels, np.eye(4)), root / f"PROMISE12/C{seed}{tag}.mha"
            )
    for seed in range(4):
        for voxels, folder in zip(scene(50 + seed), ("images", "masks"), strict=True):
            save(root / f"data/{folder}/c{seed}.nii.gz", voxels)
    for name in ("cases", "prostate158", "prostatex"):
        table(root / f"{name}.csv", [(f"c{at}", at, f",site {at % 2}") for at in range(4)])
    lists = {"train8a": range(8), "train8b": range(8, 16), "train16": range(16), "test": (24, 25)}
    for name, numbers in (lists | {"amos-ct": (0, 1)}).items():
        (root / f"{name}.txt").write_text("\n".join(f"c{number}" for number in numbers))
    return root


@pytest.mark.parametrize("name", examples())
def test_every_example_runs(name, public, tmp_path, small_transformer):
    file, out = public / f"{name}.toml", tmp_path / "out"
    thin = "\n[training.plan_changes]\nwidths = [8, 8{}]\n"
    text = run("study", "--example", name).stdout
    file.write_text(text + thin.format("" if "Task0" in text else ", 8"))
    run("study", file, "-o", out, "--steps", 1, "--device", "cpu")
    design, rows = read_design(file), scores(out)
    names = [model.name for model in design.models]
    seen = {
        model: [[*row.values()][1:10] for row in rows if row["model"] == model] for model in names
    }
    assert all(seen[names[0]] == own != [] for own in seen.values())
    report = BeautifulSoup((out / "report.html").read_text(encoding="utf-8"), "html.parser")
    headings = {heading.text for heading in report("h2")}
    assert ("Training size" in headings) == (name in ("few-scans", "fixed-lists"))
    assert ("Corrupted scans" in headings) == (name == "corruptions")
    for ending in ("md", "tex"):
        text = (out / f"tables.{ending}").read_text(encoding="utf-8")
        assert "Holm p" in text and all(model in text for model in names)


def test_a_study_is_train_predict_and_evaluate(study, tmp_path, no_report):
    file, out = study(models='[[models]]\nname = "m"\nsteps = 12\n', top='dataset="data"\nseeds=3')
    (trial,) = ibunet.study(file, out, device="cpu").trials
    model = train_small(tmp_path / "data", tmp_path / "m", cases=["c0", "c1"], steps=12, seed=3)
    ibunet.predict(model, tmp_path / "data", tmp_path / "masks", cases=["c2", "c3"])
    for masks in (tmp_path / "masks", next(out.glob("runs/*/masks/clean"))):
        assert trial.evaluation == ibunet.evaluate(masks, tmp_path / "data", cases=["c2", "c3"])
    assert trial.evaluation.mean.dice > 0


def test_nothing_is_done_twice_and_a_study_extends(study, work, no_report):
    ibunet.study(*study())
    first = scores(study()[1])
    assert work == {"trained": 2, "predicted": 4}
    ibunet.study(*study())
    assert work == {"trained": 2, "predicted": 4} and scores(study()[1]) == first

    more = PAIR.replace("plain", "renamed") + '[[models]]\nname = "twin"\n'
    file, out = study(LISTS + "[corruptions]\nblur = 1", more, 'dataset = "data"\nseeds = [0, 1]')
    planned = ibunet.plan_study(file, out)
    assert [(r.trained, r.predictions_left) for r in planned] == [(True, 2)] * 3 + [(False, 4)] * 3
    assert [r.seconds > 0 for r in planned] == [True, True, False] * 2
    ibunet.study(file, out)
    assert work == {"trained": 4, "predicted": 16}


def test_edits_are_noticed(study, work, tmp_path, no_report):
    file, out = study(models='[[models]]\nname = "m"\n')
    ibunet.study(file, out)
    save(tmp_path / "data/masks/c2.nii.gz", scene(7)[1])
    save(tmp_path / "data/images/c3.nii.gz", scene(7)[0])
    ibunet.study(file, out)
    assert work == {"trained": 1, "predicted": 3}
    assert scores(out)[0]["reference_voxels"] == str(np.sum(scene(7)[1] == 1))
    save(tmp_path / "data/masks/c0.nii.gz", scene(8)[1])
    ibunet.study(file, out)
    assert work == {"trained": 2, "predicted": 5}


def test_an_interruption_leaves_no_mask_of_an_earlier_scan(study, work, tmp_path, no_report):
    file, out = study(models='[[models]]\nname = "m"\n')
    ibunet.study(file, out)
    save(tmp_path / "data/images/c3.nii.gz", scene(7)[0])

    def interrupt(progress):
        if progress.task == "Predicting":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ibunet.study(file, out, progress=interrupt)
    ibunet.study(file, out)
    assert work["predicted"] == 3


def test_datasets_that_share_case_names_keep_their_own_masks(study, tmp_path, no_report):
    for voxels, folder in zip(scene(9, (20, 16, 16)), ("images", "masks"), strict=True):
        save(tmp_path / f"other/{folder}/c2.nii.gz", voxels)
    other = '[[external]]\nname = "../St. Anne: 3 T"\ndataset = "other"\n'
    file, out = study(LISTS + other, '[[models]]\nname = "m"\n')
    own, theirs = ibunet.study(file, out).trials
    assert own.look("c2").predicted.shape != theirs.look("c2").predicted.shape
    assert len(list(out.glob("runs/*/masks/clean-St-Anne-3-T-*/c2.nii.gz"))) == 1


def test_a_study_keeps_the_recipe_that_it_began_with(study, monkeypatch, no_report):
    ibunet.study(*study())
    monkeypatch.setitem(RECIPES, "robust", RECIPES["paper"])
    file, out = study(top='dataset = "data"\nseeds = [0, 1]')
    ibunet.study(file, out)
    assert [ibunet.load(f).card.settings.recipe.name for f in out.glob("runs/*/model")] == [
        "robust"
    ] * 4


def test_test_cases_change_nothing_in_a_model(study, tmp_path, no_report):
    header = 'dataset = "data"\nallow_mismatch = true'
    file, out = study(models='[[models]]\nname = "m"\n', top=header)
    ibunet.study(file, out)
    for name in ("c2", "c3"):  # another spacing, modality and label, and all to one side
        image, mask = scene(int(name[1]), (30, 16, 16), values=(5,))
        save(tmp_path / f"data/images/{name}.nii.gz", image[8:] * 9 - 1500, np.diag([2, 2, 2, 1]))
        save(tmp_path / f"data/masks/{name}.nii.gz", mask[8:], np.diag([2, 2, 2, 1]))
    with pytest.warns(ibunet.IbunetWarning, match="another modality"):
        ibunet.study(file, tmp_path / "other")
    for name in ("model.json", "weights.safetensors"):
        a, b = (next(folder.rglob(name)).read_bytes() for folder in (out, tmp_path / "other"))
        assert a == b


@pytest.mark.parametrize("at_once", [1, 3])
def test_a_failed_run_leaves_the_others(study, monkeypatch, at_once, tmp_path):
    for module in ("studies.run", "training.lessons"):
        monkeypatch.setattr(f"ibunet.{module}.networks_at_once", lambda *_: at_once)
    wild = '[[models]]\nname = "wild"\nrecipe = "paper"\nrecipe_changes.learning_rate = 1e30\n'
    file, out = study(models=PAIR + wild)
    assert "wild, on train, seed 0 failed" in run("study", file, "-o", out, status=1).stderr
    assert {row["model"] for row in scores(out)} == {"plain", "block"}
    report = (out / "report.html").read_text(encoding="utf-8")
    assert "not finite" in report and str(tmp_path) not in report


def test_runs_side_by_side_equal_runs_in_turn(study, tmp_path, monkeypatch, no_report):
    file, out = study()
    ibunet.study(file, out)
    for module in ("studies.run", "training.lessons"):
        monkeypatch.setattr(f"ibunet.{module}.networks_at_once", lambda *_: 2)
    reports = []
    ibunet.study(file, tmp_path / "beside", progress=reports.append)
    assert {report.total for report in reports if report.task == "Training"} == {4}
    for path in out.rglob("weights.safetensors"):
        assert path.read_bytes() == (tmp_path / "beside" / path.relative_to(out)).read_bytes()


def test_a_stopped_study_resumes(study, work, no_report):
    def stop(report):
        if report.task == "Predicting" and work == {"trained": 2, "predicted": 3}:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ibunet.study(*study(), progress=stop)
    assert len(ibunet.study(*study()).trials) == 2
    assert work == {"trained": 2, "predicted": 4}


def test_a_dry_run_writes_nothing(study, tmp_path):
    file, out = study()
    before = set(tmp_path.rglob("*"))
    assert "2 run(s); expect about" in run("study", file, "-o", out, "--dry-run").stdout
    assert set(tmp_path.rglob("*")) == before


def test_merged_labels_are_scored_as_one(study, tmp_path, no_report):
    for seed in (10, 11):
        image, mask = scene(seed, values=(3, 4))
        mask[0, 0, :3] = 9
        save(tmp_path / f"other/images/{seed}.nii.gz", image)
        save(tmp_path / f"other/masks/{seed}.nii.gz", mask)
    other = '[[external]]\nname = "B"\ndataset = "other"\n'
    models = '[[models]]\nname = "m"\nsteps = 25\n'
    with pytest.raises(IbunetError, match=r"labels are 3 \(3\), 4"):
        ibunet.study(*study(other, models))
    mapping = 'labels.all = { predicted = [1, "2"], reference = [3, 4] }'
    (trial,) = ibunet.study(*study(other + mapping, models)).trials
    predicted, reference = trial.look("10").predicted > 0, scene(10)[1] > 0
    dice = 2 * (predicted & reference).sum() / (predicted.sum() + reference.sum())
    assert trial.evaluation.cases["10"]["all"].dice == pytest.approx(dice) and dice > 0.5
    with pytest.raises(IbunetError, match="mapping of 'all' has 7"):
        ibunet.study(*study(other + mapping.replace("4", "7")))


def test_no_test_scan_is_learnt_by_another_way(study, tmp_path, no_report):
    save(tmp_path / "data/images/new.nii.gz", scene(9)[0])
    (tmp_path / "test.txt").write_text("c2\nc3")
    lists = LISTS + 'test = "test.txt"'
    file, out = study(lists, '[[models]]\nname = "m"\nunlabelled = "data/images"\n')
    ibunet.study(file, out)
    assert ibunet.load(next(out.glob("runs/*/model"))).card.settings.unlabelled == ("new",)
    train_small(tmp_path / "data", tmp_path / "old", cases=["c3"])
    with pytest.raises(IbunetError, match="trained on the scans of c3"):
        ibunet.study(*study(lists, '[[models]]\nname = "m"\nfrom = "old"\n'))
    with pytest.raises(IbunetError, match="c0, c1 share a scan"):
        ibunet.study(*study(lists + '\n[[external]]\nname="B"\ndataset="data"\ncases="train.txt"'))


def divisions(file):
    design = read_design(file)
    found = divide(read_cases(design, lambda _: None), design.split)
    return {
        d.training.name: [{s.case.name for s in side} for side in (d.train, d.test)] for d in found
    }


def test_splits_keep_patients_and_copies_together(study, tmp_path):
    plain_dataset(tmp_path / "data", 9)
    rows = [(f"c{at}", at, f"p{at // 2},{'AB'[at > 3]}") for at in range(9)]
    table(tmp_path / "t.csv", [*rows, ("copy", 8, "other,b")])
    together = [{"c0", "c1"}, {"c2", "c3"}, {"c4", "c5"}, {"c6", "c7"}, {"c8", "copy"}]

    def split(text):
        found = divisions(study(f"[split]\n{text}", top='dataset = "t.csv"')[0])
        for train, test in found.values():
            assert not any(group & train and group & test for group in together)
        return found

    draws = split("sizes = [3, 6]\ndraws = 4")
    assert [len(train) for train, _ in draws.values()] == [3] * 4 + [6] * 4
    assert draws["3 cases, draw 2"][0] < draws["6 cases, draw 2"][0]
    assert len({frozenset(train) for train, _ in draws.values()}) > 4
    assert split("sizes = 6\ndraws = 2").items() <= draws.items()
    assert sorted(n for _, test in split("folds = 3").values() for n in test) == sorted(
        set().union(*together)
    )
    assert split("sites = true")["all but A"][1] == {"c0", "c1", "c2", "c3"}
    (tmp_path / "train.txt").write_text("c0")
    (tmp_path / "test.txt").write_text("c1\nc2")
    with pytest.raises(IbunetError, match="c1 share a scan or a patient"):
        split('train = "train.txt"\ntest = "test.txt"')


@pytest.mark.parametrize(
    ("text", "models", "message"),
    [
        ("", PAIR, "nothing to test on"),
        ("[split]\nfolds = 2\nsites = true", PAIR, "give one of"),
        ("[split]\nsizes = 4", PAIR, "leaves no case to test"),
        ("[split]\nsizes = 5", PAIR, "cannot be drawn from 4"),
        ("[split]\nsites = true", PAIR, "have no site"),
        ("[split]\nsizes = [1, 2]\ndraws = 2000", PAIR, "the limit is 2,000"),
        ('[split]\ntrain = "C:\\Users"', PAIR, "not TOML.*line 3.*Windows path"),
        (LISTS + "[corruptions]\nblurr = 1", PAIR, "corruptions.blurr"),
        (LISTS + "[corruptions]\nblur = [1, 1.0]", PAIR, "given twice"),
        (LISTS + "[corruptions]\nnoise = nan", PAIR, "corruptions.noise"),
        (LISTS, PAIR + PAIR, "plain, block is given twice"),
        (LISTS, PAIR + 'baseline = "none"', "baseline none is none of"),
        (LISTS, PAIR + "ib.size = 4", "models.1: There is no kernel of size 4"),
        (LISTS, PAIR + 'recipe = "fast"', "no recipe 'fast'"),
        (LISTS, PAIR + "plan_changes.patch_size = [9, 9, 9]", "'block': In plan_changes"),
        (LISTS, PAIR + "recipe_changes.warp.angel = 1", "warp.angel"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(study, text, models, message):
    file, out = study(text, models)
    with pytest.raises(IbunetError, match=message):
        ibunet.study(file, out)
    assert not out.exists()


def test_a_folder_of_other_files_is_refused(study, tmp_path):
    with pytest.raises(IbunetError, match="already holds images, masks"):
        ibunet.study(study()[0], tmp_path / "data")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_study_file_as_windows_saves_it(study, encoding):
    file, _ = study("[split]\ntrain = 'lists\\a.txt'")
    clean = read_design(file)
    file.write_text(file.read_text().replace(" ", "\xa0"), encoding=encoding, newline="\r\n")
    assert read_design(file) == clean and clean.split.train == (file.parent / "lists/a.txt",)


def test_baselines(public):
    def of(name):
        (public / "b.toml").write_text(examples()[name])
        return read_design(public / "b.toml").baselines

    assert of("sites") == {"IB-nnU-Net": "nnU-Net"}
    assert len(of("backbones")) == 6 and of("backbones")["IB-V-Net"] == "V-Net"
    assert len(of("ablations")) == 11 and set(of("ablations").values()) == {"Published block"}


def read_case(root, image, affine):
    raw_dataset(root, [(image, (image > 150).astype(np.uint8))], affines=[affine])
    (summary,) = ibunet.check(root).cases
    return summary.case.read()[0], summary


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_a_corruption_follows_from_the_scan_alone(kind, tmp_path):
    assert [*Corruptions.model_fields] == [*CORRUPTIONS]
    image, affine, turn = scene(0, (14, 16, 18))[0], np.diag([1, 1.5, 2, 1]), ([2, 0, 1], [1, 0, 0])
    case = read_case(tmp_path / "a", image, affine)
    state = torch.get_rng_state()
    weak, strong = (corrupt(*case, kind, strength).voxels[0] for strength in (0.5, 1))
    assert torch.equal(state, torch.get_rng_state())
    assert 0 < np.abs(weak - image).mean() < np.abs(strong - image).mean()
    torch.rand(3)
    turned = corrupt(*read_case(tmp_path / "b", *stored_as(image, affine, *turn)), kind, 1)
    assert np.array_equal(turned.voxels[0], stored_as(strong, affine, *turn)[0])


def test_strengths_are_in_their_units(tmp_path):
    image = scene(0, (24, 24, 24))[0]
    case = read_case(tmp_path, image, np.diag([1, 2, 4, 1]))

    def changed(kind, strength):
        return corrupt(*case, kind, strength).voxels[0]

    assert np.std(changed("noise", 0.5) - image) == pytest.approx(image.std() / 2, rel=0.03)
    assert np.std(changed("raw_noise", 45) - image) == pytest.approx(45, rel=0.03)
    assert np.allclose(changed("blur", 2), gaussian_filter(image, [2, 1, 0.5]), atol=1e-3)


def test_every_model_predicts_the_same_corrupted_scans(study, monkeypatch, no_report):
    seen, segment = [], ibunet.Model.segment
    monkeypatch.setattr(
        ibunet.Model,
        "segment",
        lambda m, scan, *a, **k: seen.append(scan) or segment(m, scan, *a, **k),
    )
    trials = ibunet.study(*study(LISTS + "[corruptions]\nnoise = 1")).trials
    plain, block = np.reshape([scan.voxels for scan in seen], (2, 4, -1))
    assert np.array_equal(plain, block) and len(np.unique(plain, axis=0)) == 4
    assert np.array_equal(trials[-1].look("c3").scan.voxels.ravel(), plain[3])


def test_motion_rotates_about_the_scans_centre(tmp_path):
    """In a scan of 51 cm, rotations about a corner would move its central ball by voxels."""
    distance = np.linalg.norm(np.indices((17,) * 3).T - 8, axis=-1)
    image = 100 + 1000 * np.exp(-(distance**2) / 8).astype(np.float32)
    moved = corrupt(*read_case(tmp_path, image, np.diag([30, 30, 30, 1])), "motion", 10).voxels[0]
    assert np.abs(moved - image)[4:13, 4:13, 4:13].max() < 150
