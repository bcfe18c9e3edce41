"""What each format version stored must keep opening. The files in `stored/` never change."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import CPU, make_step, plain_dataset, scene, train_small
from safetensors.torch import save_file

import ibunet
from ibunet.datasets.labels import LabelScheme
from ibunet.models.card import ModelCard, name_digest
from ibunet.models.folder import members
from ibunet.networks.build import build
from ibunet.networks.settings import NetworkSettings
from ibunet.training.trainee import Trainee
from ibunet.volumes.legend import read_legend

STORED = Path(__file__).parent / "stored" / "1"


def filled(shapes):
    """Tensors of these names and shapes, with values that depend on nothing else."""
    return {
        name: torch.arange(torch.Size(shape).numel())
        .add(len(name))
        .square()
        .remainder(17)
        .sub(7.5)
        .div(20)
        .view(shape)
        for name, shape in shapes.items()
    }


def checkpoint():
    return filled(json.loads((STORED / "checkpoint-shapes.json").read_text()))


def fingerprint(settings):
    """A digest of a network's tensor names and shapes, and some of what it computes."""
    plan = ModelCard.read(STORED / "model.json").settings.plan
    network = build(plan, 2, NetworkSettings.model_validate(settings)).double().eval()
    shapes = {name: [*tensor.shape] for name, tensor in network.state_dict().items()}
    network.load_state_dict(filled(shapes))
    logits = network(torch.arange(16**3).double().sin().view(1, 1, 16, 16, 16))
    digest = hashlib.sha256(json.dumps(shapes, sort_keys=True).encode()).hexdigest()[:16]
    return digest, logits[0, :, 3, 5, ::8].flatten().tolist()


@pytest.mark.parametrize(
    "line",
    (STORED / "networks.jsonl").read_text().splitlines(),
    ids=lambda line: json.loads(line)[0]["backbone"],
)
def test_each_backbone_reads_its_tensors_as_it_did(line, small_transformer):
    settings, digest, logits = json.loads(line)
    assert fingerprint(settings) == (digest, pytest.approx(logits, abs=1e-5))


@pytest.fixture
def folder(tmp_path):
    shutil.copy(STORED / "model.json", tmp_path)
    tensors = checkpoint()
    weights = {
        n.removeprefix("network."): t for n, t in tensors.items() if n.startswith("network.")
    }
    save_file(weights, tmp_path / "weights.safetensors", {"format_version": "1"})
    save_file(tensors, tmp_path / "checkpoint.safetensors", {"format_version": "1"})
    return tmp_path


@pytest.mark.filterwarnings("ignore:.*only background")
def test_a_model_predicts_as_it_did(folder, monkeypatch):
    monkeypatch.setattr("ibunet.devices.has_bfloat16", lambda _: False)
    scan = ibunet.Volume(scene(0)[0], [[0, -1.2, 0, 0], [1, 0, 0, 0], [0, 0, 0.9, 0], [0, 0, 0, 1]])
    shares = ibunet.load(folder, device="cpu").predict_probabilities(scan)[1].voxels
    expected = json.loads((STORED / "probabilities.json").read_text())
    assert shares[:, 3, 5, ::4].ravel() == pytest.approx(expected, abs=1e-4)


@pytest.mark.filterwarnings("ignore:.*only background")
def test_a_study_finds_its_runs_and_scores(tmp_path):
    shutil.copytree(STORED / "study", tmp_path, dirs_exist_ok=True)
    (scores,) = tmp_path.rglob("scores.json")
    stored = json.loads(scores.read_text())
    plain_dataset(tmp_path / "data", 2)
    ibunet.study(tmp_path / "study.toml", tmp_path / "out", device="cpu")
    assert list(tmp_path.rglob("scores.json")) == [scores]
    found = json.loads(scores.read_text())
    assert found["scans"] == stored["scans"] and found["scores"].keys() == stored["scores"].keys()


def test_a_checkpoint_opens_whole(folder, dataset):
    settings = ibunet.load(folder).card.settings
    step = make_step(dataset, settings.recipe, CPU)
    trainee = Trainee(step, members(folder, settings)[0], settings)
    stored = checkpoint()
    assert trainee.done == len(stored.pop("history"))
    assert trainee.seconds == float(stored.pop("seconds"))
    torch.testing.assert_close(step.state(), stored)


def test_a_masks_legend_and_overlapping_labels_of_format_1():
    note = (
        '{"format_version":1,"ibunet_segments":[{"name":"GTV","values":[2,3],"colour":[1,2,3],'
        '"algorithm":"ibunet 0.1.0"}]}'
    )
    assert read_legend(note) == (ibunet.Segment("GTV", (2, 3), (1, 2, 3), "ibunet 0.1.0"),)
    labels = LabelScheme.model_validate_json(
        '{"labels":[{"name":"CTV","values":[1,3],"written":1},{"name":"GTV","values":[2,3],'
        '"written":2}],"regions":true,"combined":true,"ignore":null}'
    )
    assert labels.combined and labels.codes() == [[1, 3], [2, 3]]


def test_an_imported_models_card_opens_whole():
    stored = json.loads((STORED / "imported.json").read_text())
    card = ModelCard.read(STORED / "imported.json")
    assert card.model_dump(mode="json", exclude_unset=True) == stored
    assert card.settings.plan.nnunet.stored_axes == ("LPS",) and name_digest("c0") in card.seen


@pytest.mark.filterwarnings("ignore:.*only background")
def test_an_unfinished_run_keeps_its_stored_plan_and_folds(tmp_path):
    """Its plan has no frame, its cases have names, and its folds split a patient."""
    root, out = plain_dataset(tmp_path / "data"), tmp_path / "model"
    rows = [f"Name {'dcba'[n]},images/c{n}.nii.gz,masks/c{n}.nii.gz" for n in range(4)]
    (root / "cases.csv").write_text("\n".join(["name,image,mask", *rows]))
    train_small(root / "cases.csv", out, folds=2)
    card = json.loads((out / "model.json").read_text())
    settings = card["settings"]
    del settings["plan"]["frame"], settings["plan"]["training_range"]
    settings["cases"] = ["Name a", "Name b", "Name c", "Name d"]
    settings["folds"] = [["Name a", "Name c"], ["Name b", "Name d"]]
    (out / "unfinished.json").write_text(json.dumps(card))
    for name in ("model.json", "fold-2/weights.safetensors", "cross-validation.csv"):
        (out / name).unlink()
    patients = [f"{row},{patient}" for row, patient in zip(rows, "1233", strict=True)]
    (root / "cases.csv").write_text("\n".join(["name,image,mask,MRN", *patients]))

    resumed = ibunet.train(root / "cases.csv", out, folds=2, steps=3, device="cpu").card.settings
    assert resumed.plan.widths == (8, 8, 8) and "Name " not in (out / "model.json").read_text()
    assert resumed.folds == (resumed.cases[::2], resumed.cases[1::2])
    with (out / "cross-validation.csv").open() as file:
        assert [row["group"] for row in csv.DictReader(file)][::2] == ["training"] * 2 + [""] * 2
