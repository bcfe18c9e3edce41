import csv
import shutil
import threading
from functools import partial
from itertools import permutations, product
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from helpers import CPU, dice, oblique, raw_dataset, save, scene, stored_as, train_small
from hypothesis import given
from hypothesis import strategies as st
from nnunetv2.inference import predict_from_raw_data
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import ibunet
from ibunet import IbunetError, Volume
from ibunet.datasets import cases
from ibunet.datasets.labels import Label, LabelScheme
from ibunet.inference import prediction_files
from ibunet.inference.agreement import Agreement
from ibunet.inference.decisions import Decider, interpolated
from ibunet.inference.export import export
from ibunet.inference.windows import Windows
from ibunet.outputs import lock_directory
from ibunet.transforms.preprocess import Framing
from ibunet.transforms.resample import grid_taps
from ibunet.volumes import nifti
from ibunet.volumes.geometry import Orientation

AS_STORED = Orientation((0, 1, 2), (False,) * 3)
shapes = st.tuples(*[st.integers(2, 26)] * 3)


@pytest.fixture(scope="module")
def model(model_folder):
    return ibunet.load(model_folder, device="cpu")


def toy_network(outputs):
    torch.manual_seed(0)
    return torch.nn.Conv3d(1, outputs, 3, padding=1).requires_grad_(False)


def segment(
    image, target, *, outputs=3, patch=(8, 6, 10), flips=(), budget=2**30, nearest=None, soft=True
):
    network = toy_network(outputs)
    windows = Windows(
        [network], image, outputs=outputs, patch_size=patch, flip_axes=flips, batch_size=3
    )
    framing = Framing(
        AS_STORED, tuple(slice(0, size) for size in target), image.shape[1:], None, nearest
    )
    shares = np.full((outputs, *target), np.nan, np.float32) if soft else None
    labels = LabelScheme.of_values(range(1, outputs))
    return export(
        windows, framing, labels, shape=target, budget_bytes=budget, probabilities=shares
    ), shares


@pytest.mark.parametrize("shape", [(21, 13, 30), (5, 6, 11), (8, 3, 7)])
def test_windows_equal_nnunets(shape, monkeypatch):
    # nnU-Net sums in float16, which loses the small weights along a window's edges.
    gaussian = partial(predict_from_raw_data.compute_gaussian, dtype=torch.float32)
    monkeypatch.setattr(predict_from_raw_data, "compute_gaussian", gaussian)
    monkeypatch.setattr(torch, "half", torch.float32)
    image = torch.randn(1, *shape, generator=torch.Generator().manual_seed(1))
    theirs = predict_from_raw_data.nnUNetPredictor(
        device=CPU, perform_everything_on_device=False, allow_tqdm=False
    )
    theirs.network, theirs.allowed_mirroring_axes = toy_network(3), (0, 2)
    theirs.configuration_manager = SimpleNamespace(patch_size=[8, 6, 10])
    theirs.label_manager = SimpleNamespace(num_segmentation_heads=3)
    expected = theirs.predict_sliding_window_return_logits(image).float().softmax(0)
    assert np.allclose(segment(image, shape, flips=(0, 2))[1], expected, atol=1e-5)


@given(shapes, shapes, st.sampled_from([1, 20_000, 2**21, 2**30]), st.sampled_from([None, 0, 2]))
def test_export_in_pieces_equals_resampling_the_whole(source, target, budget, nearest):
    image = torch.randn(1, *source, generator=torch.Generator().manual_seed(1))
    logits = torch.from_numpy(segment(image, source)[1]).log()[None]
    if nearest is not None:
        middles = source[nearest] / target[nearest] * (np.arange(target[nearest]) + 0.5) - 0.5
        picked = np.floor(middles + 0.5).astype(int)
        logits = logits.index_select(nearest + 2, torch.from_numpy(picked))
    expected = F.interpolate(logits, target, mode="trilinear")[0].softmax(0)
    mask, shares = segment(image, target, budget=budget, nearest=nearest)
    assert np.allclose(shares, expected, atol=1e-4)
    assert np.mean(mask != shares.argmax(0)) < 1e-3


@given(shapes, shapes, st.sampled_from([20_000, 2**30]), st.sampled_from([None, 0, 2]))
def test_interpolating_only_at_contours_changes_no_label(source, target, budget, nearest):
    coarse = torch.randn(1, 1, 3, 3, 3, generator=torch.Generator().manual_seed(1))
    image = F.interpolate(coarse, source, mode="trilinear")[0]
    options = {"outputs": 20, "budget": budget, "nearest": nearest}
    everywhere, alone = (segment(image, target, soft=soft, **options)[0] for soft in (True, False))
    assert np.mean(alone != everywhere) < 1e-3


@pytest.mark.parametrize("combined", [False, True])
def test_regions_too_are_chosen_alike_at_contours(combined):
    regions = tuple(Label(name=f"r{v}", values=(v, 9), written=v) for v in (1, 2, 3))
    decider = Decider(LabelScheme(labels=regions, regions=True, combined=combined), CPU)
    coarse = torch.randn(1, 3, 3, 3, 3, generator=torch.Generator().manual_seed(1))
    slab = F.interpolate(coarse, (8, 9, 10), mode="trilinear")[0].movedim(0, -1).contiguous()
    taps = grid_taps((8, 9, 10), (13, 20, 7), None)
    expected = decider.choose(interpolated(slab, taps))
    assert len(expected.unique()) > 3
    assert torch.equal(decider.choose_at_contours(slab, taps, 50), expected)


def test_memory_does_not_grow_with_classes_times_voxels():
    class Largest(TorchDispatchMode):
        bytes = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.bytes = max(self.bytes, result.nbytes if torch.is_tensor(result) else 0)
            return result

    budget = 2**21
    for side in (24, 48):  # all logits would take 44 MB at the larger size
        with Largest() as largest:
            image = torch.randn(1, side // 2, side, side)
            segment(image, (side,) * 3, outputs=100, patch=(8, 8, 8), budget=budget, soft=False)
        assert largest.bytes < 1.3 * budget


def test_all_48_storages_give_one_mask(model):
    image, affine = scene(50, (19, 17, 9))[0], oblique((0.9, 1.1, 1.7))
    expected = model.predict(Volume(image, affine)).voxels
    assert np.unique(expected).tolist() == [0, 100, 2035]
    for storage in product(permutations(range(3)), product([False, True], repeat=3)):
        mask = model.predict(Volume(*stored_as(image, affine, *storage)))
        assert np.array_equal(mask.voxels, stored_as(expected, affine, *storage)[0])


def test_another_spacing_finds_the_same_place(model):
    image, reference = scene(50, (20, 16, 18), values=(100, 2035))
    image, reference = (np.roll(a, 2, 0).repeat(2, 0).repeat(3, 2) for a in (image, reference))
    mask = model.predict(Volume(image, np.diag([1 / 2, 1, 1 / 3, 1]))).voxels
    assert dice(mask > 0, reference > 0) > 0.9


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".mha"])
def test_an_oblique_scan_with_a_zero_border(model, tmp_path, ending):
    image = np.pad(scene(50, (13, 17, 7))[0], [(1, 3), (4, 2), (1, 1)])
    nifti = save(tmp_path / "in/scan.nii.gz", image, oblique((1, 1, 1.4)))
    scan = tmp_path / f"in/scan{ending}"
    if scan != nifti:
        sitk.WriteImage(sitk.ReadImage(nifti), scan)
    path = ibunet.predict(model, scan, tmp_path / "out")["scan"]
    assert path.name == scan.name
    source, mask = sitk.ReadImage(scan), sitk.ReadImage(path)
    assert mask.GetSize() == (17, 23, 9)
    for getter in ("GetOrigin", "GetSpacing", "GetDirection"):
        assert getattr(mask, getter)() == pytest.approx(getattr(source, getter)(), abs=1e-6)
    voxels = sitk.GetArrayFromImage(mask).T
    assert voxels[7, 12, 4] == 2035
    assert not voxels[image == 0].any()
    if scan == nifti:
        assert np.array_equal(nib.load(path).affine, nib.load(scan).affine)


def test_probabilities_agree_with_the_mask(model, tmp_path):
    scan = save(tmp_path / "a.nii", np.pad(scene(50, (15, 16, 17))[0], 2), np.diag([-1, 1, 1, 1]))
    mask = nib.load(ibunet.predict(model, scan, tmp_path / "out", probabilities=True)["a"])
    shares = nib.load(tmp_path / "out/probabilities/a.nii.gz")
    assert np.array_equal(shares.affine, mask.affine)
    assert np.allclose(shares.get_fdata().sum(-1), 1, atol=1e-5)
    assert np.array_equal(np.array([0, 100, 2035])[shares.get_fdata().argmax(-1)], mask.get_fdata())
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == [
        "a.nii.gz",
        "predictions.csv",
        "probabilities",
    ]


def test_flips_make_the_answer_symmetric(model):
    image = scene(50)[0]

    def asymmetry(flips):
        a, b = (
            model.predict_probabilities(Volume(voxels, np.eye(4)), flips=flips)[1].voxels
            for voxels in (image, image[::-1])
        )
        return np.abs(a - b[:, ::-1]).max()

    assert asymmetry(flips=True) < 1e-4 < 1e-2 < asymmetry(flips=False)


def test_the_callers_voxels_are_left_alone(model):
    image = np.ascontiguousarray(scene(50)[0].T).T
    model.predict(Volume(image, np.eye(4)))
    assert np.array_equal(image, scene(50)[0])


@pytest.mark.parametrize(
    ("voxels", "spacing", "message"),
    [
        (np.stack([scene(0)[0]] * 2), 1, "2 channel.*needs 1"),
        (np.ones((8, 8, 8)), 1, "constant"),
        (scene(0)[0], 1000, "past the limit"),
        (scene(0)[0], 0.001, "too few to segment"),
    ],
)
def test_unfit_scans_are_refused(model, voxels, spacing, message):
    with pytest.raises(IbunetError, match=message):
        model.predict(Volume(voxels, np.diag([spacing] * 3 + [1])), allow_mismatch=True)


@pytest.mark.filterwarnings("ignore:.*only background")
def test_an_mr_given_to_a_ct_model_is_named(tmp_path):
    cases = [(image * 5 - 1400, mask) for image, mask in map(scene, range(2))]
    model = train_small(raw_dataset(tmp_path / "data", cases, channels=["CT"]), tmp_path / "model")
    with pytest.raises(IbunetError, match=r"intensities from \d+.*expected CT \(-\d+"):
        model.predict(Volume(scene(5)[0], np.eye(4)))


@pytest.mark.filterwarnings("ignore:.*only background")
def test_channels_in_another_order_are_refused(tmp_path):
    root = raw_dataset(tmp_path / "data", [scene(0)], channels=["T2", "ADC"])
    model, table = train_small(root, tmp_path / "model"), root / "cases.csv"
    row = "x,imagesTr/c0_0000.nii.gz,imagesTr/c0_0001.nii.gz"
    table.write_text(f"case,image_adc,image_t2\n{row}")
    with pytest.raises(IbunetError, match="are adc, t2, but T2, ADC are expected"):
        ibunet.predict(model, table, tmp_path / "out")
    table.write_text(f"case,image_t2,image_adc\n{row}")
    assert list(ibunet.predict(model, table, tmp_path / "out")) == ["x"]


def test_one_bad_scan_does_not_stop_the_others(model, dataset, tmp_path):
    folder = shutil.copytree(dataset / "images", tmp_path / "in")
    (folder / "c1.nii.gz").write_bytes((folder / "c1.nii.gz").read_bytes()[:900])
    with pytest.raises(IbunetError, match=r"Case c1.*cut short"):
        ibunet.predict(model, folder, tmp_path / "out")
    assert sorted(path.name[:2] for path in (tmp_path / "out").glob("[!.]*")) == [
        "c0",
        "c2",
        "c3",
        "pr",
    ]


def test_scans_are_read_and_written_beside_the_network(model, dataset, tmp_path, monkeypatch):
    """Each wait would time out if the three took turns."""
    events = {name: threading.Event() for name in ("c2 read", "c1 segmenting", "c0 written")}
    read, segment, write = cases.read_scan, model.segment, prediction_files.write_stored

    def reading(files, *args, **options):
        if files[0].name == "c2.nii.gz":
            events["c2 read"].set()
        return read(files, *args, **options)

    def segmenting(scan, file, **options):
        if file.name == "c1.nii.gz":
            events["c1 segmenting"].set()
            assert events["c2 read"].wait(30) and events["c0 written"].wait(30)
        return segment(scan, file, **options)

    def writing(volume, path, **options):
        assert events["c1 segmenting"].wait(30)
        write(volume, path, **options)
        events["c0 written"].set()

    monkeypatch.setattr(cases, "read_scan", reading)
    monkeypatch.setattr(model, "segment", segmenting)
    monkeypatch.setattr(prediction_files, "write_stored", writing)
    masks = ibunet.predict(model, dataset, tmp_path)
    monkeypatch.undo()
    for name, path in masks.items():
        alone = model.predict(dataset / f"images/{name}.nii.gz")
        assert np.array_equal(ibunet.read_volume(path).voxels, alone.voxels)


@pytest.mark.parametrize("name", ["c0", "c3"])
def test_a_failed_write_is_raised(model, dataset, tmp_path, name, monkeypatch):
    write = nifti.write

    def write_or_fail(volume, path):
        if np.array_equal(volume.voxels, expected):
            raise OSError(28, "No space left on device")
        write(volume, path)

    expected = model.predict(dataset / f"images/{name}.nii.gz").voxels
    monkeypatch.setattr(nifti, "write", write_or_fail)
    with pytest.raises(IbunetError, match=f"{name}.*cannot be written"):
        ibunet.predict(model, dataset, tmp_path, overwrite=True)


def test_bfloat16_gives_nearly_the_same_probabilities(model, dataset, monkeypatch):
    shares = []
    for bfloat16 in (False, True):
        monkeypatch.setattr("ibunet.devices.has_bfloat16", lambda _, answer=bfloat16: answer)
        shares.append(model.predict_probabilities(dataset / "images/c0.nii.gz")[1].voxels)
    assert 0 < np.abs(shares[0] - shares[1]).mean() < 0.005


def test_outputs_never_replace_anything_unasked(model, model_folder, dataset, tmp_path):
    root, out = shutil.copytree(dataset, tmp_path / "data"), tmp_path / "out"
    ibunet.predict(model, root, out, cases=["c0"])
    other_scan = save(tmp_path / "second/c0.nii.gz", scene(9)[0])
    twin = save(tmp_path / "other/C0.nii", scene(0)[0])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.nii*")}
    for inputs, where, overwrite, message in [
        (root, root / "images", True, "holds input scans"),
        (root, root / "masks", True, "holds input scans or their masks"),
        (root / "images", root / "masks", True, "no record of being ibunet's"),
        (root, model_folder, True, "holds a model"),
        (other_scan, out, False, "already has c0.nii.gz"),
        ([root, twin], tmp_path / "new", True, "Several scans or masks have this name"),
    ]:
        with pytest.raises(IbunetError, match=message):
            ibunet.predict(model, inputs, where, overwrite=overwrite)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*.nii*")}
    assert len(ibunet.predict(model, root, out, overwrite=True)) == 4


def test_numbered_files(model, tmp_path):
    files = [save(tmp_path / "in" / f"x_{index:04}.nii", scene(index)[0]) for index in range(2)]
    assert list(ibunet.predict(model, files[0], tmp_path / "a")) == ["x"]
    with pytest.raises(IbunetError, match=r"2 channel.*--cases"):
        ibunet.predict(model, files, tmp_path / "b")
    both = ["x_0000", "x_0001"]
    assert list(ibunet.predict(model, files, tmp_path / "c", cases=both)) == both


def agreed(*votes):
    """Of networks that each say one (outputs, D, H, W) array, whatever they see."""
    agreement = Agreement(len(votes[0]), False, torch.device("cpu"))
    windows = Windows(
        [lambda _, vote=vote: vote[None] for vote in votes],
        votes[0][:1],
        outputs=len(votes[0]),
        patch_size=votes[0].shape[1:],
        flip_axes=(),
        batch_size=1,
        agreement=agreement,
    )
    list(windows.slabs((slice(0, 4), slice(0, 4))))
    return agreement.by_label()


def sure_of(start, stop):
    logits = torch.zeros(2, 8, 4, 4)
    logits[1] = -40
    logits[1, start:stop] = 40
    return logits


def test_confidence_is_the_mean_dice_between_votes():
    assert agreed(sure_of(0, 4), sure_of(0, 4)) == pytest.approx([1])
    assert agreed(sure_of(0, 4), sure_of(2, 6)) == pytest.approx([(1 + 0.5) / 2])
    assert agreed(sure_of(0, 4), sure_of(4, 8)) == pytest.approx([0.5])
    assert agreed(torch.zeros(2, 8, 4, 4)) == pytest.approx([0.5])


def test_confidence_is_the_same_in_any_batches():
    image, found = torch.randn(1, 13, 9, 12, generator=torch.Generator().manual_seed(0)), []
    networks = [toy_network(3), lambda patches: 3 * toy_network(3)(patches)]
    for batch_size in (1, 3, 100):
        agreement = Agreement(3, False, torch.device("cpu"))
        options = {"patch_size": (8, 6, 10), "flip_axes": (0, 2), "agreement": agreement}
        windows = Windows(networks, image, outputs=3, batch_size=batch_size, **options)
        list(windows.slabs((slice(0, 9), slice(0, 12))))
        found.append(agreement.by_label())
        assert not agreement.open
    assert np.allclose(found[1:], found[0], atol=1e-5)


def test_confidence_falls_on_noise_and_changes_no_mask(model):
    image = scene(11)[0]
    noise = np.random.default_rng(0).normal(0, 1, image.shape)
    scans = [ibunet.Volume(image + sd * noise, np.diag([1, 1, 1, 1.0])) for sd in (0, 60, 300)]
    found = [model.assess(scan) for scan in scans]
    assert 1 > found[0].confidence > found[1].confidence > found[2].confidence >= 0
    assert np.array_equal(found[0].mask.voxels, model.predict(scans[0]).voxels)
    assert found[0].volumes_ml["100"] == pytest.approx((found[0].mask.voxels == 100).sum() / 1000)


def test_the_table_ranks_cases_and_keeps_earlier_rows(model, tmp_path):
    noise = np.random.default_rng(0).normal(0, 80, (16,) * 3).astype(np.float32)
    clean = save(tmp_path / "in/=1+1.nii.gz", scene(11)[0])
    noisy = save(tmp_path / "in/noisy.nii.gz", scene(11)[0] + noise)
    table = tmp_path / "out/predictions.csv"
    ibunet.predict(model, clean, table.parent)
    header, *rows = table.read_text().replace(",", ";").splitlines()  # as a spreadsheet saves it
    table.write_text("\n".join([f"{header};note", *(f"{row};seen" for row in rows)]), "utf-8-sig")
    ibunet.predict(model, noisy, table.parent)
    ibunet.predict(model, noisy, table.parent, overwrite=True)
    rows = list(csv.DictReader(table.open()))
    assert [(r["case"], r["note"]) for r in rows] == [("noisy", None)] * 2 + [("'=1+1", "seen")] * 2
    table.write_text("my own notes")
    with pytest.raises(IbunetError, match="edited after ibunet wrote it"):
        ibunet.predict(model, noisy, table.parent, overwrite=True)
    with lock_directory(tmp_path / "busy"), pytest.raises(IbunetError, match="Another run"):
        ibunet.predict(model, noisy, tmp_path / "busy")
