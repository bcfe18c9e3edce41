"""Their models on our engine, and our block in their pipeline, against the real `nnunetv2`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import nnunets
import numpy as np
import pytest
import torch
from dicoms import write_series
from helpers import CPU, dice, oblique, raw_dataset, run, save, scene, stored_as
from nnunets import NAME, agreement, edit, stretched

import ibunet
from ibunet import IbunetError, IbunetWarning
from ibunet.explanations.probe import probe
from ibunet.interop.nnunet_weights import _KNOWN_TRAINER
from ibunet.interop.onnx_metadata import describe
from ibunet.transforms.preprocess import preprocess
from ibunet.volumes.geometry import Orientation, realigned

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*only background", "ignore::DeprecationWarning"),
    pytest.mark.skipif(sys.platform != "linux", reason="nnU-Net's workers are forked"),
    pytest.mark.xdist_group("nnunet"),
]
LPS = np.diag([-1.0, -1, 1, 1])
SAGITTAL = np.array([[-4.0, 0, 0, 0], [0, 0, 0.7, 0], [0, -0.7, 0, 0], [0, 0, 0, 1]])


@pytest.fixture(scope="module")
def cubic(tmp_path_factory):
    """Two of five folds on isotropic CT, of which the first has a mask of its validation."""
    root = tmp_path_factory.mktemp("cubic")
    cases = [(image - 300, mask) for image, mask in map(scene, range(5))]
    nnunets.prepare(root, cases, channels=["CT"], affines=[LPS] * 5)
    folder = nnunets.train(root, [0, 1])
    (name,) = splits(folder)[0]["val"]
    save(folder / f"fold_0/validation/{name}.nii.gz", cases[0][1], LPS)
    return folder


@pytest.fixture(scope="module")
def thick(tmp_path_factory):
    """Regions in two MR channels, on thick sagittal slices with zeros around the body."""
    root = tmp_path_factory.mktemp("thick")
    nnunets.prepare(
        root,
        [stretched(seed, (6, 32, 24), 3) for seed in range(3)],
        channels=["T2", "ADC"],
        affines=[SAGITTAL] * 3,
        labels={"background": 0, "whole": [1, 2], "core": 2},
        regions_class_order=[1, 2],
    )
    return nnunets.train(root, ["all"], steps=60)


@pytest.fixture
def copied(cubic, tmp_path):
    return Path(shutil.copytree(cubic, tmp_path / "theirs"))


def splits(folder):
    file = folder.parents[2] / "nnUNet_preprocessed" / NAME / "splits_final.json"
    return json.loads(file.read_text())


def raw(folder):
    return folder.parents[2] / "nnUNet_raw" / NAME


def setup_of(plans):
    return plans["configurations"]["3d_fullres"]


def network_of(plans):
    return setup_of(plans)["architecture"]["arch_kwargs"]


def resave(path, change):
    checkpoint = torch.load(path, weights_only=False)
    change(checkpoint)
    torch.save(checkpoint, path)


def ct_scans(folder):
    """Larger and smaller than the patch, resampled, oblique, and in thick slices."""
    grids = [
        ((16, 16, 16), LPS),
        ((31, 25, 27), LPS @ np.diag([0.7, 0.7, 0.9, 1])),
        ((25, 13, 30), LPS @ oblique((0.7, 1.1, 0.8))),
        ((33, 30, 6), LPS @ np.diag([0.6, 0.6, 3.5, 1])),
    ]
    return [
        [save(folder / f"s{seed}_0000.nii.gz", stretched(9 + seed, shape)[0] - 300, affine)]
        for seed, (shape, affine) in enumerate(grids)
    ]


def command(root, *arguments, **variables):
    program = Path(sys.executable).with_name(arguments[0])
    env = os.environ | nnunets.environment(root, PYTHONPATH=str(nnunets.NO_PRIMUS), **variables)
    env["OMP_WAIT_POLICY"] = "PASSIVE"  # it takes every core, and would spin beside other tests
    done = subprocess.run(
        [program, *map(str, arguments[1:])], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_isotropic_folds_agree_with_nnunet(cubic, tmp_path):
    theirs = nnunets.predict(cubic, ct_scans(tmp_path / "scans"), tmp_path / "theirs")
    assert "fold_1/checkpoint_final" in run("import-nnunet", cubic, "-o", tmp_path / "m").stderr
    run("predict", tmp_path / "m", tmp_path / "scans", "-o", tmp_path / "ours")
    assert agreement(tmp_path / "ours", theirs) >= 0.999
    settings = ibunet.load(tmp_path / "m").card.settings
    assert [list(fold) for fold in settings.folds] == [fold["val"] for fold in splits(cubic)[:2]]
    assert str(cubic.parents[2]) not in (tmp_path / "m/model.json").read_text()
    run("import-nnunet", cubic.parent, "-o", tmp_path / "m")  # the same again, from its dataset
    other = run("import-nnunet", cubic / "fold_1", "-o", tmp_path / "m", status=1)
    assert "holds another model" in other.stderr
    assert "origin" in run("train", raw(cubic), "-o", tmp_path / "m", status=1).stderr


def test_a_hardly_trained_model_agrees_even_where_float16_decides(cubic, tmp_path):
    folder = nnunets.train(cubic.parents[2], [0], "nnUNetTrainerNoDA", steps=6)
    folder = folder.rename(tmp_path / "unsure")
    theirs = nnunets.predict(folder, ct_scans(tmp_path / "scans"), tmp_path / "theirs")
    model = ibunet.import_nnunet(folder, tmp_path / "m", orientation="lps")
    ibunet.predict(model, tmp_path / "scans", tmp_path / "ours")
    assert agreement(tmp_path / "ours", theirs) >= 0.999


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIO", "NibabelIOWithReorient"])
def test_thick_slices_and_regions_agree_with_nnunet(thick, tmp_path, reader):
    folder = Path(shutil.copytree(thick, tmp_path / "copy"))
    edit(folder / "plans.json", lambda plans: plans.update(image_reader_writer=reader))
    scans = []
    grids = [((6, 32, 24), 1), ((9, 45, 20), (0.8, 0.8, 1.2)), ((14, 24, 24), (0.5, 1.5, 1.5))]
    for seed, (shape, scale) in enumerate(grids):
        image, affine = stretched(9 + seed, shape, 2)[0], SAGITTAL.copy()
        affine[:3, :3] *= scale
        if "Reorient" in reader:  # so that turning it gives the order that was trained on
            image, affine = stored_as(
                image, np.diag([*np.linalg.norm(affine, axis=0)]), (1, 2, 0), (1, 0, 1)
            )
        scans.append(
            [save(tmp_path / f"scans/s{seed}_000{c}.nii.gz", image, affine) for c in (0, 1)]
        )
    model = ibunet.import_nnunet(folder, tmp_path / "m", orientation=raw(thick))
    assert model.plan.axes == "RSA" and model.plan.mask_normalization and model.labels.regions
    ibunet.predict(model, tmp_path / "scans", tmp_path / "ours")
    theirs = nnunets.predict(folder, scans, tmp_path / "theirs", ["all"])
    assert agreement(tmp_path / "ours", theirs) >= 0.999


@pytest.mark.parametrize("seed", range(40))
def test_any_grid_is_preprocessed_as_by_nnunet(thick, imported_thick, tmp_path, seed):
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    rng = np.random.default_rng(seed)
    spacing = rng.choice([0.35, 0.7, 1.05, 2, 3, 6], 3)
    image = stretched(seed, rng.integers(4, 24, 3), 1)[0]
    affine = np.sign(SAGITTAL) @ oblique(spacing, (seed % 2 * 9, 0, 0))
    files = [str(save(tmp_path / "s.nii.gz", image, affine))] * 2
    plans = PlansManager(str(thick / "plans.json"))
    how = plans, plans.get_configuration("3d_fullres"), str(thick / "dataset.json")
    expected = DefaultPreprocessor(verbose=False).run_case(files, None, *how)[0]
    scan = ibunet.inference.model.open_scan(files)[0]
    np.testing.assert_allclose(preprocess(scan, imported_thick.plan, CPU)[1], expected, atol=1e-4)


@pytest.fixture(scope="module")
def imported_thick(thick, tmp_path_factory):
    return ibunet.import_nnunet(thick, tmp_path_factory.mktemp("imported") / "m")


def test_old_plans_inherited_configurations_and_fewer_flips(copied, tmp_path):
    def old(plans):
        setup, network = setup_of(plans), network_of(plans)
        del setup["architecture"]
        setup |= {
            "UNet_class_name": "PlainConvUNet",
            "UNet_base_num_features": 8,
            "unet_max_num_features": 8,
            "n_conv_per_stage_encoder": network["n_conv_per_stage"],
            "n_conv_per_stage_decoder": network["n_conv_per_stage_decoder"],
            "num_pool_per_axis": [],
            "pool_op_kernel_sizes": network["strides"],
            "conv_kernel_sizes": network["kernel_sizes"],
        }
        plans["configurations"]["coarse"] = {"inherits_from": "3d_fullres", "spacing": [1.2] * 3}

    def coarse(checkpoint):
        checkpoint["init_args"]["configuration"] = "coarse"
        checkpoint["inference_allowed_mirroring_axes"] = (0, 1)

    edit(copied / "plans.json", old)
    resave(copied / "fold_1/checkpoint_final.pth", coarse)
    with pytest.raises(IbunetError, match=r"configuration, inference_.* not that of the first"):
        ibunet.import_nnunet(copied, tmp_path / "m")
    model = ibunet.import_nnunet(copied / "fold_1", tmp_path / "m")
    with pytest.warns(UserWarning, match="old nnU-Net plans"):
        theirs = nnunets.predict(copied, ct_scans(tmp_path / "scans"), tmp_path / "masks", [1])
    ibunet.predict(model, tmp_path / "scans", tmp_path / "ours")
    assert agreement(tmp_path / "ours", theirs) >= 0.999 and model.card.flip_axes == (0, 1)

    with pytest.raises(IbunetError, match="another modality or unit than the expected CT"):
        model.predict(ibunet.Volume(scene(0)[0] + 300, LPS))


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 0, 2)])
def test_a_file_that_is_stored_otherwise_is_reoriented(cubic, tmp_path, order):
    model, image = ibunet.import_nnunet(cubic, tmp_path / "m"), stretched(9, (18, 21, 23))[0] - 300
    expected = model.predict_probabilities(ibunet.Volume(image, LPS))[1].voxels[1]
    flips = (True, False, True)
    restored = model.predict_probabilities(ibunet.Volume(*stored_as(image, LPS, order, flips)))[1]
    assert np.array_equal(restored.voxels[1], stored_as(expected, LPS, order, flips)[0])


def test_an_unknown_training_orientation_is_asked_for(copied, tmp_path):
    shutil.rmtree(copied / "fold_0/validation")
    for options, message in [([], "with --orientation"), (["--orientation", "LPR"], "got 'LPR'")]:
        assert (
            message in run("import-nnunet", copied, "-o", tmp_path / "m", *options, status=1).stderr
        )
    scan = save(tmp_path / "scan.nii.gz", scene(0)[0], SAGITTAL)
    for name, orientation, codes in [("a", "ras, lps", ("RAS", "LPS")), ("b", scan, ("LIA",))]:
        model = ibunet.import_nnunet(copied, tmp_path / name, orientation=orientation)
        assert model.plan.stored_axes == codes


def test_spacing_and_channels_are_taken_as_nnunet_takes_them(thick, imported_thick, tmp_path):
    """The sform has another spacing than pixdim, and the second channel another origin."""
    files = []
    for channel in (0, 1):
        affine = SAGITTAL @ np.diag([0.5, 1.4, 1.4, 1]) + 6 * channel * np.eye(4, k=3)
        image = nib.Nifti1Image(stretched(9 + channel, (8, 36, 24), 2)[0], affine)
        image.header.set_zooms((3, 0.6, 0.7))
        files.append(tmp_path / f"s_000{channel}.nii.gz")
        image.to_filename(files[-1])
    ibunet.predict(imported_thick, files, tmp_path / "ours")
    theirs = nnunets.predict(thick, [files], tmp_path / "theirs", ["all"])
    assert agreement(tmp_path / "ours", theirs) >= 0.999


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (setup_of, {"patch_size": [16, 16]}, "a 2d model"),
        (setup_of, {"previous_stage": "3d_lowres"}, "a cascade"),
        (setup_of, {"preprocessor_name": "Mine"}, "preprocessor_name, Mine"),
        (setup_of, {"resampling_fn_data": "resample_torch_fornnunet"}, "resample_torch"),
        (setup_of, {"normalization_schemes": ["Mine"]}, "normalisation, Mine"),
        (setup_of, {"spacing": None}, "spacing_mm"),
        (setup_of, {"inherits_from": "3d_fullres"}, "not plans as nnU-Net"),
        (lambda p: setup_of(p)["resampling_fn_data_kwargs"], {"order": 1}, "'order': 1"),
        (lambda p: setup_of(p)["architecture"], {"network_class_name": "a.ResEnc"}, "a.ResEnc"),
        (network_of, {"nonlin": "torch.nn.ReLU"}, "nonlin, ReLU"),
        (network_of, {"nonlin_kwargs": {"negative_slope": 0.2}}, "negative_slope, 0.2"),
        (network_of, {"n_conv_per_stage": [1, 2, 2]}, "n_conv_per_stage"),
        (network_of, {"features_per_stage": [8, 16, 8]}, "no encoder.stages.1"),
        (lambda plans: plans, {"image_reader_writer": "Tiff3DIO"}, "Tiff3DIO"),
        (lambda plans: plans, {"configurations": {}}, "lacks '3d_fullres'"),
    ],
)
def test_plans_that_cannot_be_reproduced_are_named(copied, tmp_path, part, change, message):
    edit(copied / "plans.json", lambda plans: part(plans).update(change))
    assert message in run("import-nnunet", copied, "-o", tmp_path / "m", status=1).stderr
    assert not (tmp_path / "m").exists()


def test_checkpoints_are_never_executed_and_doubtful_ones_are_named(copied, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    def refusal(*options):
        return run("import-nnunet", file.parent, "-o", tmp_path / "m", *options, status=1).stderr

    file = copied / "fold_0/checkpoint_final.pth"
    resave(file, lambda saved: saved.update(trainer_name="nnUNetTrainerMine"))
    assert "nnUNetTrainerMine, is custom" in refusal()
    run("import-nnunet", file.parent, "-o", tmp_path / "custom", "--any-trainer")
    resave(file, lambda saved: saved["network_weights"].update(gate=torch.ones(1)))
    assert "also has gate" in refusal("--any-trainer")
    resave(file, lambda saved: saved.update(logging=Trap()))
    assert "would run posix.mkdir" in refusal() and not (tmp_path / "sprung").exists()
    file.write_bytes(file.read_bytes()[:5000])
    assert "damaged" in refusal()
    file.unlink()
    assert "no checkpoint_final.pth in fold_0" in refusal()
    run("import-nnunet", copied, "-o", tmp_path / "best", "--checkpoint", "best")


def test_the_known_trainers_are_those_that_keep_the_network():
    import nnunetv2.training.nnUNetTrainer as package
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    folder = Path(package.__path__[0])
    for file in folder.rglob("*.py"):
        __import__(".".join([package.__name__, *file.relative_to(folder).with_suffix("").parts]))
    waiting, count = [nnUNetTrainer], 0
    while waiting:
        trainer = waiting.pop()
        waiting += [t for t in trainer.__subclasses__() if t.__module__.startswith("nnunetv2")]
        plain = trainer.build_network_architecture is nnUNetTrainer.build_network_architecture
        assert bool(_KNOWN_TRAINER.fullmatch(trainer.__name__)) == plain, trainer
        count += 1
    assert count > 50


def test_fine_tuning_keeps_the_weights_axes_and_then_turns_every_scan(thick, tmp_path):
    source = ibunet.import_nnunet(thick, tmp_path / "m")
    still = ibunet.recipes.PAPER.model_copy(update={"learning_rate": 0})
    tuned = ibunet.train(
        raw(thick), tmp_path / "t", from_model=tmp_path / "m", steps=1, recipe=still
    )
    assert (tuned.plan.axes, tuned.plan.mirrored, tuned.plan.nnunet) == ("RAS", "RS", None)
    image, mask = stretched(9, (6, 32, 24), 3)
    scan = ibunet.Volume(np.stack([image] * 2), SAGITTAL)
    expected = source.predict(scan, flips=False).voxels
    assert dice(expected > 0, mask > 0) > 0.7
    turned, affine = stored_as(image, SAGITTAL, (2, 0, 1), (1, 1, 0))
    found = tuned.predict(ibunet.Volume(np.stack([turned] * 2), affine), flips=False).voxels
    assert (found == stored_as(expected, SAGITTAL, (2, 0, 1), (1, 1, 0))[0]).mean() > 0.995

    # What `explain` draws lies where the mask does, though the network's axes are others.
    attention = probe(source, scan, np.array([13, 10, 24.0]), source.labels.labels[:1]).attention
    weights = attention.values**4
    middle = (np.indices(weights.shape) * weights).sum((1, 2, 3)) / weights.sum()
    standard = Orientation.of(SAGITTAL).view(expected)
    centre_mm = (np.argwhere(standard).mean(0) + 0.5) * [0.7, 0.7, 4]
    assert attention.corner_mm + (middle + 0.5) * attention.voxel_mm == pytest.approx(
        centre_mm, abs=2
    )


def test_dicom_is_turned_as_the_training_scans_lay_and_onnx_tells_the_axes(cubic, thick, tmp_path):
    model = ibunet.import_nnunet(cubic, tmp_path / "m")
    image = stretched(9, (18, 16, 20))[0].round() - 300
    expected = model.predict(ibunet.Volume(image, LPS), flips=False).voxels
    write_series(tmp_path / "sagittal", *stored_as(image, LPS, (2, 0, 1), (0, 0, 1)))
    found = model.predict(tmp_path / "sagittal", flips=False)
    assert np.array_equal(realigned(found, ibunet.Volume(image, LPS)), expected)

    about = describe(ibunet.import_nnunet(thick, tmp_path / "thick").card)
    assert about.axes is None and about.stored_axes == (0, 2, 1) and about.channels[1]["masked"]


def test_training_honours_their_splits_and_no_fold_scores_what_it_saw(cubic, tmp_path):
    ibunet.import_nnunet(cubic, tmp_path / "m")
    options = {"from_model": tmp_path / "m", "steps": 1}
    with pytest.raises(IbunetError, match="would be scored as held out"):  # it has two of the five
        ibunet.train(raw(cubic), tmp_path / "a", folds=5, **options)
    data = Path(shutil.copytree(raw(cubic), tmp_path / "data"))
    (data / "splits_final.json").write_text(json.dumps(splits(cubic)[:2]))
    model = ibunet.train(data, tmp_path / "b", folds=2, **options)
    assert [list(fold) for fold in model.card.settings.folds] == [
        s["val"] for s in splits(cubic)[:2]
    ]
    assert len((tmp_path / "b/cross-validation.csv").read_text().splitlines()) == 1 + 2 * 2


def test_a_model_that_came_without_its_splits_says_so(cubic, copied, tmp_path):
    ibunet.import_nnunet(copied / "fold_0", tmp_path / "m")
    data = Path(shutil.copytree(raw(cubic), tmp_path / "data"))
    with pytest.warns(IbunetWarning, match="does not know all cases"):
        ibunet.train(data, tmp_path / "a", from_model=tmp_path / "m", folds=2, steps=1)


def test_training_scans_without_names_are_recognised_by_the_fingerprint(tmp_path):
    def make_cases(first_size):
        return [stretched(seed, (first_size + seed, 16, 18), 2) for seed in range(5)]

    affines = [np.diag([-0.7, -0.7, 1.3, 1])] * 5
    own = nnunets.prepare(tmp_path, make_cases(12), affines=affines)
    directory = nnunets.train(tmp_path, ["all"], steps=1)
    ibunet.import_nnunet(directory, tmp_path / "m")
    options = {"from_model": tmp_path / "m", "folds": 2, "steps": 1}
    with pytest.warns(IbunetWarning, match="does not know all cases"):
        with pytest.raises(IbunetError, match="would be scored as held out"):
            ibunet.train(own, tmp_path / "a", **options)
        other = raw_dataset(tmp_path / "other", make_cases(16), affines=affines)  # one size recurs
        assert len(ibunet.train(other, tmp_path / "b", **options).card.settings.folds) == 2


def test_our_trainer_in_their_commands(cubic, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/short.py").write_text(
        "from ibunet.interop.trainers.nnUNetTrainerIB import nnUNetTrainerIB\n"
        "class nnUNetTrainerIB_1epoch(nnUNetTrainerIB):\n"
        "    def on_train_start(self):\n"
        "        self.num_epochs, self.num_iterations_per_epoch = 1, 100\n"
        "        self.num_val_iterations_per_epoch = 1\n"
        "        super().on_train_start()\n"
    )
    ours, root, name = run("nnunet-trainer").stdout.strip(), cubic.parents[2], "nnUNetTrainerIB"
    train = "nnUNetv2_train", 1, "3d_fullres", "all", "-tr", f"{name}_1epoch", "-device", "cpu"
    command(root, *train, nnUNet_extTrainer=str(tmp_path / "own"), nnUNet_n_proc_DA="0")
    # From here on it goes by the shipped trainer's own name.
    made = cubic.with_name(f"{name}_1epoch__nnUNetPlans__3d_fullres")
    folder = made.rename(tmp_path / "ib")
    resave(folder / "fold_all/checkpoint_final.pth", lambda saved: saved.update(trainer_name=name))
    ct_scans(tmp_path / "scans")
    command(
        root,
        *("nnUNetv2_predict_from_modelfolder", "-i", tmp_path / "scans", "-o", tmp_path / "theirs"),
        *("-m", folder, "-f", "all", "-device", "cpu", "-npp", 1, "-nps", 1),
        nnUNet_extTrainer=ours,
    )
    model = ibunet.import_nnunet(folder, tmp_path / "m")
    block = model.networks[0].encoder[1]
    torch.testing.assert_close(block.response.kernel, ibunet.center_surround_kernel())
    ibunet.predict(model, tmp_path / "scans", tmp_path / "ours")
    assert agreement(tmp_path / "ours", tmp_path / "theirs") >= 0.999
    mask = np.asarray(nib.load(tmp_path / "theirs/s0.nii.gz").dataobj)
    assert dice(mask > 0, stretched(9, (16, 16, 16))[1] > 0) > 0.8
