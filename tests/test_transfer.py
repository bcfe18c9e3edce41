"""Fine-tuning a model, and learning from unlabelled scans."""

import numpy as np
import pytest
import torch
from helpers import dice, narrow, plain_dataset, raw_dataset, run, save, scene, train_small

import ibunet
from ibunet import IbunetError
from ibunet.training import lessons, loop, trainee

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    monkeypatch.setattr(trainee, "draw_curve", lambda *_: None)


@pytest.fixture
def frozen(quick_recipe):
    return quick_recipe.model_copy(update={"learning_rate": 0})


@pytest.fixture
def unlabelled(tmp_path):
    for seed in range(10, 16):
        save(tmp_path / f"more/c{seed - 10}.nii.gz", scene(seed)[0])  # named as labelled ones are
    return tmp_path / "more"


def fine_tune(data, out, source, **options):
    return ibunet.train(data, out, from_model=source, **{"steps": 1, "device": "cpu", **options})


def test_fine_tuning_starts_as_the_source(model_folder, tmp_path, frozen):
    data = plain_dataset(tmp_path / "d", 2, np.diag([1.3, 1, 1, 1]), values=(100, 2035))
    tuned, source = (
        fine_tune(data, tmp_path / "m", model_folder, recipe=frozen),
        ibunet.load(model_folder, device="cpu"),
    )
    assert tuned.plan.spacing_mm == source.plan.spacing_mm
    assert tuned.plan.median_shape == (16, 16, 21)
    torch.testing.assert_close(tuned.networks[0].state_dict(), source.networks[0].state_dict())


def test_new_labels_get_new_outputs(model_folder, tmp_path, frozen, quick_recipe):
    cases = [scene(seed) for seed in (20, 21)]
    data = raw_dataset(tmp_path / "d", cases, labels={"background": 0, "new": 1, "100": 2})
    old = ibunet.load(model_folder, device="cpu").networks[0].heads[0].weight
    new = fine_tune(data, tmp_path / "a", model_folder, recipe=frozen).networks[0].heads[0].weight
    assert torch.equal(new[[0, 2]], old[[0, 1]])
    assert not any(torch.equal(new[1], row) for row in old)
    model = fine_tune(data, tmp_path / "b", model_folder, recipe=quick_recipe, steps=60)
    image, mask = scene(22)
    predicted = model.predict(ibunet.Volume(image, np.eye(4))).voxels
    assert min(dice(predicted == value, mask == value) for value in (1, 2)) > 0.7


@pytest.mark.parametrize("backbone", ["vnet", "segresnet", "transunet"])
def test_the_source_decides_the_network(backbone, dataset, tmp_path, small_transformer):
    train_small(dataset, tmp_path / "old", backbone=backbone, ib=False, steps=1)
    data = plain_dataset(tmp_path / "d", 2, values=(7,))
    run("train", data, "-o", tmp_path / "new", "--from", tmp_path / "old", "--steps", 1)
    model = ibunet.load(tmp_path / "new")
    assert (model.card.settings.network.backbone, model.card.settings.network.ib) == (
        backbone,
        False,
    )
    assert model.labels.values == [7]


@pytest.mark.parametrize(("shift", "kept"), [(0, True), (900, False)])
def test_a_ct_window_is_kept_unless_it_would_clip_the_labels(tmp_path, shift, kept):
    def ct(name, seed, shift):
        image, mask = scene(seed)
        mask[:8] = 1  # a wide window
        cases = [(image + shift, mask if name == "old" else (mask == 1) * scene(seed)[1])]
        return raw_dataset(tmp_path / name, cases, channels=["CT"])

    old = train_small(ct("old", 0, 0), tmp_path / "a", steps=1)
    new = fine_tune(ct("new", 1, shift), tmp_path / "b", tmp_path / "a", allow_mismatch=True)
    assert (new.plan.channels[0].foreground == old.plan.channels[0].foreground) == kept


def test_what_cannot_be_fine_tuned_is_refused(dataset, model_folder, tmp_path):
    two = raw_dataset(tmp_path / "two", [scene(0)], channels=("T1", "T2"))
    for data, options, message in [
        (two, {}, "needs 1"),
        (dataset, {"ib": False}, "with the block, not nnU-Net without"),
        (dataset, {"plan": ibunet.plan(dataset)}, "changes this model's widths"),
        (dataset, {"folds": 2}, "trained on the scans of c0, c1, c2, c3"),
    ]:
        with pytest.raises(IbunetError, match=message):
            fine_tune(data, tmp_path / "m", model_folder, **options)
    assert not (tmp_path / "m").exists()
    with pytest.raises(IbunetError, match="holds another model"):
        fine_tune(dataset, model_folder, model_folder)


def test_a_student_learns_from_its_teachers_masks(
    dataset, unlabelled, tmp_path, quick_recipe, monkeypatch
):
    steps, make = [], lessons.Step
    monkeypatch.setattr(lessons, "Step", lambda *given: steps.append(make(*given)) or steps[-1])
    save(unlabelled / "copy.nii.gz", scene(0)[0])
    save(unlabelled / "c0_mask.nii.gz", np.ones((3, 3, 3), np.uint8))  # never read
    options = {"cases": ["c0", "c1"], "recipe": quick_recipe, "steps": 50}
    model = train_small(dataset, tmp_path / "m", unlabelled=unlabelled, **options)
    assert len(model.card.settings.unlabelled) == 6 and len(model.card.seen) == 8
    offsets = steps[1].patches.feed.offsets
    assert len(offsets.unique()) == 8 and (offsets <= offsets[1]).float().mean() == 0.5
    taught = steps[1].patches.feed.codes[offsets[2] : offsets[3]].view(16, 16, 16).numpy().T
    assert dice(taught > 0, scene(10)[1] > 0) > 0.85
    assert dice(model.predict(unlabelled / "c3.nii.gz").voxels > 0, scene(13)[1] > 0) > 0.85
    assert {path.name for path in (tmp_path / "m").glob("[!.]*")} == {
        "model.json",
        "signatures.safetensors",
        "weights.safetensors",
    }


@pytest.mark.parametrize("task", ["Training", "Predicting", "Training with unlabelled scans"])
def test_self_training_resumes_exactly(
    task, dataset, unlabelled, tmp_path, monkeypatch, quick_recipe
):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(loop, "_SAVES_APART", 0)
    monkeypatch.setattr(loop, "_REPORT_SECONDS", 0)

    def stop(report):
        if (report.task, report.done) == (task, 3):
            raise KeyboardInterrupt

    options = {"unlabelled": unlabelled, "steps": 8, "recipe": quick_recipe}
    train_small(dataset, tmp_path / "a", **options)
    with pytest.raises(KeyboardInterrupt):
        train_small(dataset, tmp_path / "b", progress=stop, **options)
    with pytest.raises(IbunetError, match="differs in seed"):
        train_small(dataset, tmp_path / "b", seed=1, **options)
    train_small(dataset, tmp_path / "b", **options)
    a, b = ((tmp_path / name / "weights.safetensors").read_bytes() for name in "ab")
    assert a == b


def test_each_fold_has_a_teacher_that_never_saw_its_patients(
    dataset, unlabelled, tmp_path, monkeypatch
):
    rows = [f"{dataset}/images/c{at}.nii.gz,{dataset}/masks/c{at}.nii.gz,p{at}" for at in range(2)]
    (tmp_path / "a.csv").write_text("\n".join(["image,mask,patient", *rows]))
    (tmp_path / "b.csv").write_text("image,patient\nmore/c4.nii.gz,p0\nmore/c5.nii.gz,p9")
    labelled, label = [], lessons.model_labelled

    def spy(teacher, scans, survey, folder, progress):
        labelled.append((folder.parts[-3], [scan.case.name for scan in scans]))
        return label(teacher, scans, survey, folder, progress)

    monkeypatch.setattr(lessons, "model_labelled", spy)
    model = train_small(tmp_path / "a.csv", tmp_path / "m", unlabelled=tmp_path / "b.csv", folds=2)
    assert labelled == [
        (f"fold-{number}", ["c5"] if fold == ("c0",) else ["c4", "c5"])
        for number, fold in enumerate(model.card.settings.folds, 1)
    ]


def test_bad_unlabelled_scans_are_refused_before_training(dataset, unlabelled, tmp_path):
    narrow(ibunet.plan(dataset)).write(tmp_path / "plan.json")
    train = ("train", dataset, "-o", tmp_path / "m", "--plan", tmp_path / "plan.json")
    assert "no unlabelled scan" in run(*train, "--unlabelled", dataset, status=1).stderr
    save(unlabelled / "two.nii.gz", np.stack([scene(0)[0]] * 2, -1))
    (unlabelled / "cut.nii.gz").write_bytes(b"\x1f")
    assert "2 faults" in run(*train, "--unlabelled", unlabelled, status=1).stderr
    assert not (tmp_path / "m").exists()
