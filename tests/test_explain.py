import numpy as np
import pytest
import torch
from helpers import make_network, narrow, oblique, raw_dataset, save, scene, stored_as, train_small
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.image import imread
from matplotlib.text import Text
from scipy import ndimage
from torch import nn

import ibunet
from ibunet import IbunetError, OnOff
from ibunet.datasets.labels import LabelScheme
from ibunet.explanations import run
from ibunet.explanations.probe import grad_cam, probe
from ibunet.networks.build import BACKBONES, build
from ibunet.networks.settings import NetworkSettings
from ibunet.reports.overlay import Segmentation, draw_overlay
from ibunet.reports.planes import Grid, View, deepest_point

pytestmark = [
    pytest.mark.usefixtures("small_transformer"),
    pytest.mark.filterwarnings("ignore:.*only background"),
]
PICTURES = ["kernel", "responses", "features", "attention", "contours"]


@pytest.fixture
def figures(monkeypatch):
    """The figures that `explain` would save, by name."""
    kept = {}
    monkeypatch.setattr(run, "save", lambda figure, path: kept.update({path.stem: figure}))
    return kept


@pytest.fixture
def scan(dataset):
    return dataset / "images/c0.nii.gz"


def texts(figure):
    return {text.get_text() for text in figure.findobj(Text)}


def centre_mm(grid, values):
    """The centre of mass of a map's upper half."""
    weights = (values - values.max() / 2).clip(0)
    return grid.corner_mm + (np.array(ndimage.center_of_mass(weights)) + 0.5) * grid.voxel_mm


def test_it_writes_five_pictures_and_replaces_them_only_if_asked(
    model_folder, scan, dataset, tmp_path
):
    out = tmp_path / "out"
    paths = ibunet.explain(model_folder, scan, out)
    assert paths == {name: out / f"{name}.png" for name in PICTURES}
    assert all(imread(path).std() > 0.1 for path in paths.values())
    plain = train_small(dataset, tmp_path / "plain", ib=False)
    with pytest.raises(IbunetError, match=r"already has kernel\.png"):
        ibunet.explain(plain, scan, out)
    paths = ibunet.explain(plain, scan, out, overwrite=True, label=100)
    assert list(paths) == PICTURES[2:] and set(out.iterdir()) == set(paths.values())


@pytest.mark.parametrize("backbone", BACKBONES)
def test_two_models_of_other_plans_stand_side_by_side(
    backbone, model_folder, scan, dataset, tmp_path, figures
):
    plan = narrow(ibunet.plan(dataset), axes="RSA", spacing_mm=(2, 0.7, 0.7), widths=(2, 2, 2))
    ib = OnOff(size=3, response="after-pooling")
    other = train_small(dataset, tmp_path / "other", plan=plan, backbone=backbone, ib=ib, steps=1)
    ibunet.explain(model_folder, scan, tmp_path, against=other)
    assert set(figures) == set(PICTURES)
    for figure in figures.values():
        found = {" ".join(text.split()) for text in texts(figure)}
        assert {"nnU-Net with the block", str(other.card.settings.network)} <= found


@pytest.mark.parametrize(
    ("axes", "spacing_mm", "plane"),
    [
        ("RAS", (1.5, 1.5, 1.5), "Axial"),
        ("ARS", (1.5, 1.5, 1), "Axial"),
        ("RSA", (3, 1, 1), "Sagittal"),
    ],
)
def test_slices_are_the_plans(axes, spacing_mm, plane, dataset, tmp_path, figures):
    plan = narrow(ibunet.plan(dataset), axes=axes, spacing_mm=spacing_mm)
    model = train_small(dataset, tmp_path / "m", plan=plan, ib=OnOff(shape="cylindrical"), steps=1)
    ibunet.explain(model, ibunet.Volume(scene(0, (16, 19, 18))[0], np.eye(4)), tmp_path)
    assert any(text.startswith(f"{plane} feature maps") for text in texts(figures["features"]))
    [section] = [a for a in figures["kernel"].axes if a.get_title() == "On, across slices"]
    assert not np.diff(section.collections[0].get_array(), axis=0).any()


def test_how_a_scan_is_stored_changes_no_picture(model_folder, tmp_path, figures):
    image, affine, pixels = scene(5, (20, 17, 14))[0], oblique((0.9, 1, 1.3)), []
    for stored in ((image, affine), stored_as(image, affine, (2, 0, 1), (True, False, True))):
        ibunet.explain(model_folder, ibunet.Volume(*stored), tmp_path)
        pixels.append([FigureCanvasAgg(f).print_to_buffer()[0] for f in figures.values()])
    for a, b in zip(*pixels, strict=True):
        a, b = (np.frombuffer(each, np.uint8).astype(int) for each in (a, b))
        assert np.abs(a - b).mean() < 0.1


@pytest.mark.parametrize("count", [1, 2])
def test_sides_and_proportions_are_true(count):
    """A bright box at the patient's right, front and top, in an LPS scan of thick slices."""
    voxels = np.zeros((40, 30, 10))
    voxels[2:12, 2:12, 7:9] = 1  # 10 mm each way
    scan = ibunet.Volume(voxels, np.diag([-1, -1, 5, 1]))
    image = Grid.of(voxels, scan)
    view = View(image, deepest_point(Grid.of(voxels > 0, scan)), image.bounds_mm)
    figure = draw_overlay(view, [Segmentation("", image, [])] * count)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    bright = np.asarray(canvas.buffer_rgba())[::-1, :, 0] > 127
    for axes, nearest in zip(figure.axes[::count], ["AR", "RS", "AS"], strict=True):
        (left, bottom), (right, top) = axes.bbox.get_points().astype(int)
        parts = ndimage.label(bright[bottom + 2 : top - 2, left + 2 : right - 2])[0]
        rows, columns = np.nonzero(parts == np.bincount(parts.ravel())[1:].argmax() + 1)
        assert np.ptp(rows) == pytest.approx(np.ptp(columns), rel=0.1)
        share = np.array([columns.mean() / (right - left), rows.mean() / (top - bottom)])
        letters = {t.get_text(): np.linalg.norm(share - t.xy) for t in axes.texts}
        letters = {text: distance for text, distance in letters.items() if len(text) == 1}
        assert sorted(sorted(letters, key=letters.get)[:2]) == [*nearest]


@pytest.mark.parametrize("backbone", ["nnunet", "unet", "vnet", "segresnet"])
@pytest.mark.parametrize("ib", [False, True, OnOff(response="after-pooling")])
def test_every_map_lies_where_the_scan_has_its_cause(backbone, ib, model_folder):
    """A network that only blurs, on a cropped, resampled scan that is larger than its window."""
    model, spacing_mm = ibunet.load(model_folder, device="cpu"), np.array([0.8, 1.5, 1.1])
    model.plan = model.plan.model_copy(
        update={"axes": "RSA", "spacing_mm": (1, 1.2, 0.9), "patch_size": (32, 40, 36)}
    )
    settings = NetworkSettings(backbone=backbone, ib=ib)
    model.networks = [build(model.plan, 3, settings).eval()]
    for name, parameter in model.networks[0].named_parameters():
        nn.init.constant_(parameter, 0 if "bias" in name else 1)
    places = (np.moveaxis(np.indices((70, 40, 30)), 0, -1) + 0.5) * spacing_mm
    spot = np.array([30.3, 35.6, 17.2])
    image = 100 + 100 * np.exp(-np.square(places - spot).sum(-1) / 12)
    image[:6] = 0
    scan = ibunet.Volume(image.astype(np.float32), np.diag([*spacing_mm, 1]))
    found = probe(model, scan, spot[::-1] + 1, model.labels.labels)
    for grid in [found.response] if ib else found.features:
        values = grid.values[0] if grid.values.ndim == 4 else grid.values
        assert centre_mm(grid, values) == pytest.approx(spot[::-1], abs=0.25)
    assert np.array_equal(found.attention.bounds_mm, found.features[0].bounds_mm)


@pytest.mark.parametrize("backbone", ["nnunet", "segresnet"])
@pytest.mark.parametrize("regions", [False, True])
def test_the_attention_map_is_grad_cam(backbone, regions):
    scheme = LabelScheme.of_values([1, 2]).model_copy(update={"regions": regions})
    network, seen = make_network(backbone, outputs=scheme.outputs).eval(), []
    network.favour_background(regions)
    [last] = [part for part in network.heads[0].modules() if isinstance(part, nn.Conv3d)]
    last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    logits = network(torch.randn(1, 1, 6, 16, 24, generator=torch.Generator().manual_seed(0)))[0]
    maps = []
    for index, label in enumerate(scheme.labels):
        score = logits[index] if regions else logits[index + 1] - logits[0]
        [gradient] = torch.autograd.grad(score.sum(), seen, retain_graph=True)
        maps.append((gradient.mean((2, 3, 4), keepdim=True) * seen[0]).sum(1)[0].relu())
        torch.testing.assert_close(grad_cam(network, logits, scheme, [label]), maps[-1])
    assert any(each.any() for each in maps)
    torch.testing.assert_close(
        grad_cam(network, logits, scheme, scheme.labels), torch.maximum(*maps)
    )


@pytest.mark.parametrize("shape", [(16, 16, 2), (90, 3, 16)])
def test_a_sliver_of_a_scan(shape, model_folder, tmp_path, figures):
    ibunet.explain(model_folder, ibunet.Volume(scene(0, shape)[0], np.eye(4)), tmp_path)
    for figure in figures.values():
        assert np.std(np.frombuffer(FigureCanvasAgg(figure).print_to_buffer()[0], np.uint8)) > 10


def test_names_stay_text_and_the_scans_name_stays_out(tmp_path, figures):
    labels = {"background": 0, r"$\oops$": 1, "_core": 2}
    root = raw_dataset(tmp_path / "data", [scene(0)], labels=labels)
    folders = [
        train_small(root, tmp_path / name, steps=1) and tmp_path / name for name in ("$a^$", "b")
    ]
    scan = save(tmp_path / "Jane Doe.nii.gz", scene(1)[0])
    ibunet.explain(folders[0], scan, tmp_path, against=folders[1])
    for figure in figures.values():
        FigureCanvasAgg(figure).draw()
        assert "$a^$" in str(texts(figure)) and "Doe" not in str(texts(figure))
    image = Grid.of(scene(0)[1], ibunet.Volume(scene(0)[1], np.eye(4)))
    drawn = Segmentation("", image, ibunet.check(root).labels.labels)
    figure = draw_overlay(View(image, np.full(3, 8), image.bounds_mm), [drawn])
    FigureCanvasAgg(figure).draw()
    assert {r"$\oops$", "_core"} <= texts(figure)


def test_a_label_is_drawn_alone_with_its_reference(model_folder, scan, dataset, tmp_path, figures):
    ibunet.explain(
        model_folder, scan, tmp_path, label="2035", reference=dataset / "masks/c0.nii.gz"
    )
    assert [t.get_text() for t in figures["contours"].legends[0].get_texts()] == [
        "2035",
        "reference",
    ]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"label": "liver"}, "no label 'liver'. Its labels are 100, 2035"),
        ({"format": "gif"}, "no format 'gif'"),
        ({"against": "."}, "not a model"),
        ({"reference": "other-values.nii.gz"}, r"other-values\.nii\.gz: The mask holds 1, 2"),
        ({"reference": "other-grid.nii.gz"}, "not on the grid"),
        ({"out": "other-grid.nii.gz"}, "This is a file"),
        ({"scan": ["other-values.nii.gz"] * 2}, r"other-values\.nii\.gz: It has 2 channel"),
    ],
)
def test_refusals_write_nothing(options, reason, model_folder, scan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "other-values.nii.gz", scene(0)[1])
    save(tmp_path / "other-grid.nii.gz", scene(0, (16, 16, 20), (100, 2035))[1])
    with pytest.raises(IbunetError, match=reason):
        ibunet.explain(**{"model": model_folder, "scan": scan, "out": "out"} | options)
    assert not (tmp_path / "out").exists()
