"""Exported models in ONNX Runtime."""

import json
from itertools import product

import nibabel as nib
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import plain_dataset, run, scene, stored_as, train_small
from scipy import ndimage

import ibunet
from ibunet import IbunetError
from ibunet.interop import onnx_file, onnx_metadata
from ibunet.networks.build import BACKBONES
from ibunet.transforms.preprocess import _normalise

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")


def opened(path):
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    about = json.loads(session.get_modelmeta().custom_metadata_map["ibunet"])
    return lambda patches: session.run(["logits"], {"patches": patches})[0], about


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbones_logits_are_pytorchs(backbone, tmp_path, small_transformer):
    data = plain_dataset(tmp_path / "data", 2, np.diag([1, 1, 3.5, 1]), shape=(16, 16, 8))
    model = train_small(
        data, tmp_path / "m", backbone=backbone, folds=2 if backbone == "nnunet" else None
    )
    run("export", tmp_path / "m", "-o", tmp_path / "m.onnx")
    network, _ = opened(tmp_path / "m.onnx")
    patches = 1 + torch.randn(
        3, 1, *model.plan.patch_size, generator=torch.Generator().manual_seed(1)
    )
    with torch.no_grad():
        expected = torch.stack([each(patches) for each in model.networks]).mean(0)
    np.testing.assert_allclose(network(patches.numpy()), expected, atol=2e-4)
    content = (tmp_path / "m.onnx").read_bytes()
    assert b".py" not in content and b'"c0"' not in content


def test_the_metadata_alone_leads_to_our_mask(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ibunet.devices.has_bfloat16", lambda _: False)
    network, about = opened(ibunet.export(model_folder, tmp_path / "m.onnx"))
    image, affine = stored_as(
        scene(7, (20, 16, 14))[0], np.diag([0.8, 1, 1.15, 1]), (1, 2, 0), (1, 0, 1)
    )

    def resized(x, shape, order):
        return ndimage.zoom(
            x, np.divide(shape, x.shape), order=order, mode="nearest", grid_mode=True
        )

    turning = nib.orientations
    turn = turning.ornt_transform(nib.io_orientation(affine), turning.axcodes2ornt(about["axes"]))
    turned = nib.Nifti1Image(image, affine).as_reoriented(turn)
    x = eval(about["channels"][0]["formula"], vars(np) | {"x": turned.get_fdata()})
    shape = np.round(np.multiply(x.shape, turned.header.get_zooms()) / about["spacing_mm"])
    patch = resized(x, shape, 3).clip(x.min(), x.max()).astype(np.float32)[None, None]
    assert [*patch.shape[2:]] == about["patch_size"]
    flips = [sum(some, ()) for some in product(*([(), (2 + a,)] for a in about["flip_axes"]))]
    logits = np.mean([np.flip(network(np.flip(patch, f).copy()), f)[0] for f in flips], 0)
    values = np.array([0, *(label["written"] for label in about["labels"]["labels"])])
    mask = values[np.argmax([resized(output, x.shape, 1) for output in logits], 0)]

    ours = ibunet.load(model_folder).predict(ibunet.Volume(image, affine)).voxels
    assert (mask == turning.apply_orientation(ours, turn)).mean() > 0.999 and mask.max() == 2035


@pytest.mark.parametrize("kind", ibunet.planning.plan.Normalization.__args__)
def test_each_formula_is_what_we_compute(dataset, kind):
    channel = ibunet.plan(dataset).channels[0].model_copy(update={"normalization": kind})
    image = scene(0)[0]
    described = eval(onnx_metadata._formula(channel), vars(np) | {"x": image})
    _normalise(torch.from_numpy(image := image.copy()), channel, None)
    np.testing.assert_allclose(described, image, atol=1e-5)


def test_refusals_leave_files_as_they_are(model_folder, tmp_path, monkeypatch):
    out = tmp_path / "m.onnx"
    out.write_text("mine")
    for options, message in [
        (["-o", out], "--overwrite"),
        (["-o", tmp_path / "m.json"], "ends in .onnx"),
        (["-o", out, "--overwrite"], "not replaced"),
        (["-o", tmp_path / "new.onnx", "--fold", 2], "no fold 2"),
    ]:
        assert message in run("export", model_folder, *options, status=1).stderr
    graph = onnx_file._graph
    wrong = torch.nn.Conv3d(1, 3, 1).eval()
    monkeypatch.setattr(onnx_file, "_graph", lambda _, shape: graph(wrong, shape))
    with pytest.raises(IbunetError, match="logits differ"):
        ibunet.export(model_folder, tmp_path / "new.onnx")
    monkeypatch.setattr(onnx_file, "_MOST_BYTES", 10)
    with pytest.raises(IbunetError, match="--fold"):
        ibunet.export(model_folder, tmp_path / "new.onnx")
    assert [*tmp_path.iterdir()] == [out] and out.read_text() == "mine"
