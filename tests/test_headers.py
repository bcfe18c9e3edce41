"""Spatial units, qform against sform, missing orientations, and series with missing slices."""

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from dicoms import GEOMETRIES, write_series
from helpers import plain_dataset, raw_dataset, run, save, scene, train_small

import ibunet
from ibunet import IbunetError, Volume, read_volume

pytestmark = pytest.mark.filterwarnings("ignore:.*only background")
IMAGE, MASK = scene(0)
SHIFTED = np.eye(4) + 5 * np.eye(4, k=3)
MIRRORED = np.diag([-1.0, 1, 1, 1]) + 15 * np.eye(4, k=3)


def save_forms(path, voxels, qform, sform, codes=(1, 2)):
    image = nib.Nifti1Image(voxels, None)
    image.header.set_qform(qform, codes[0])
    image.header.set_sform(sform, codes[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)
    return path


def save_nrrd(path, *fields):
    header = ["NRRD0004", "type: float", "dimension: 3", "sizes: 16 16 16", "endian: little"]
    path.write_bytes(
        "\n".join([*header, "encoding: raw", *fields, "", ""]).encode() + IMAGE.tobytes("F")
    )
    return path


def get_itk_geometry(path):
    image = sitk.ReadImage(path)
    return pytest.approx([*image.GetOrigin(), *image.GetSpacing(), *image.GetDirection()], abs=1e-4)


def assert_same_itk_geometry(first, second):
    assert get_itk_geometry(first).expected == get_itk_geometry(second)


@pytest.mark.parametrize(
    ("unit", "size"), [("microns", 1000), ("µm", 1000), ("cm", 0.1), ("m", 1e-3)]
)
def test_nrrd_units_are_honoured_and_written_back(model_folder, tmp_path, unit, size):
    scan = save_nrrd(
        tmp_path / "a.nrrd",
        "space: right-anterior-superior",
        f"space directions: ({size},0,0) (0,{size},0) (0,0,{size})",
        f'space units: "{unit}" "{unit}" "{unit}"',
        f"space origin: ({5 * size},0,0)",
    )
    assert read_volume(scan).affine == pytest.approx(SHIFTED)
    mask = ibunet.predict(model_folder, scan, tmp_path / "out", device="cpu")["a"]
    assert_same_itk_geometry(mask, scan)
    for path in (mask, *(ibunet.convert(scan, tmp_path / name) for name in ("b.nii", "b.mha"))):
        assert read_volume(path).affine == pytest.approx(SHIFTED)


def test_units_of_plain_spacings_metaimage_and_analyze(tmp_path):
    nrrd = save_nrrd(tmp_path / "a.nrrd", "spacings: 2 2 2", 'units: "cm" "cm" "cm"')
    ibunet.write_volume(Volume(IMAGE, np.diag([2, 2, 2, 1])), mha := tmp_path / "a.mha")
    mha.write_bytes(mha.read_bytes().replace(b"DimSize", b"DistanceUnits = cm\nDimSize"))
    analyze = nib.AnalyzeImage(IMAGE, np.diag([2, 2, 2, 1]))
    analyze.header["vox_units"] = b"cm"
    analyze.to_filename(tmp_path / "a.img")
    for path in (nrrd, mha, tmp_path / "a.img", tmp_path / "a.hdr"):
        volume = read_volume(path)
        assert volume.spacing_mm == pytest.approx([20] * 3) and np.array_equal(volume.voxels, IMAGE)
    with pytest.raises(IbunetError, match="unit 'furlong' is unknown"):
        read_volume(save_nrrd(nrrd, "spacings: 2 2 2", 'units: "furlong" "mm" "mm"'))


@pytest.mark.parametrize("codes", [(1, 1), (1, 2), (2, 4)])
@pytest.mark.parametrize("format", ["nifti", "nrrd"])
def test_a_mask_lies_on_a_scan_whose_forms_differ_by_a_shift(model_folder, tmp_path, codes, format):
    scan = save_forms(tmp_path / "a.nii.gz", IMAGE, np.eye(4), SHIFTED, codes)
    mask = ibunet.predict(model_folder, scan, tmp_path / "out", format=format, device="cpu")["a"]
    assert_same_itk_geometry(mask, scan)
    if format == "nifti":
        assert np.array_equal(nib.load(mask).affine, nib.load(scan).affine)


@pytest.mark.parametrize("mask_affine", [np.eye(4), SHIFTED], ids=["ITK", "nibabel"])
def test_a_mask_from_either_library_pairs_with_such_a_scan(tmp_path, mask_affine):
    save_forms(tmp_path / "images/a.nii.gz", IMAGE, np.eye(4), SHIFTED)
    save(tmp_path / "masks/a.nii.gz", MASK, mask_affine)
    (summary,) = ibunet.check(tmp_path).cases
    assert np.array_equal(summary.case.read()[1], MASK)


@pytest.mark.parametrize(
    ("sform", "codes", "message"),
    [
        (MIRRORED, (1, 1), r"qform's axes \(RAS\) and the sform's \(LAS\)"),
        (MIRRORED, (1, 4), "differ by 180 degrees"),
        (np.diag([1.0, 1, 2, 1]), (1, 2), "1×1×1 mm in pixdim.*1×1×2 mm in the sform"),
    ],
)
def test_conflicting_forms_need_a_choice(model_folder, tmp_path, sform, codes, message):
    for directory, voxels in (("images", IMAGE), ("masks", MASK)):
        save_forms(tmp_path / f"data/{directory}/a.nii.gz", voxels, np.eye(4), sform, codes)
    scan, model = tmp_path / "data/images/a.nii.gz", ibunet.load(model_folder, device="cpu")
    for call in (read_volume, model.predict, lambda _: ibunet.plan(tmp_path / "data")):
        with pytest.raises(IbunetError, match=f"{message}.*--orientation qform"):
            call(scan)
    for orientation, affine in (("qform", np.eye(4)), ("sform", sform)):
        assert not ibunet.check(tmp_path / "data", orientation=orientation).faults
        expected = model.predict(Volume(IMAGE, affine)).voxels
        assert np.array_equal(model.predict(scan, orientation=orientation).voxels, expected)
        run("convert", scan, tmp_path / f"{orientation}.nii", "--orientation", orientation)
        assert read_volume(tmp_path / f"{orientation}.nii").affine == pytest.approx(affine)


def test_channels_that_only_the_sforms_register_need_a_choice(tmp_path):
    root = raw_dataset(tmp_path, [scene(0)], channels=("T2", "ADC"))
    save_forms(root / "imagesTr/c0_0001.nii.gz", IMAGE, np.eye(4) + np.eye(4, k=3), SHIFTED)
    assert "different positions relative to the first" in str(ibunet.check(root).faults[0])
    channels = ibunet.check(root, orientation="sform").cases[0].case.scan().voxels
    assert channels[1, 5:] == pytest.approx(IMAGE[:-5])


def test_a_missing_orientation_is_asked_for_where_sides_matter(model_folder, tmp_path):
    sided = np.where(np.arange(16)[:, None, None] < 8, 1, 2).astype(np.uint8) * (MASK > 0)
    labels = {"background": 0, "kidney_left": 1, "kidney_right": 2}
    root = raw_dataset(tmp_path / "data", [(IMAGE, sided)], labels=labels)
    model = train_small(root, tmp_path / "model")
    nifti = save_forms(tmp_path / "a.nii.gz", IMAGE, None, None, (0, 0))
    expected = model.predict_probabilities(Volume(IMAGE, np.diag([-1, -1, 1, 1])))[1].voxels
    for scan in (nifti, save_nrrd(tmp_path / "b.nrrd", "spacings: 1 1 1")):
        with pytest.raises(IbunetError, match=r"no orientation.*kidney_left.*--orientation"):
            model.predict(scan)
        assert np.array_equal(
            model.predict_probabilities(scan, orientation="LPS")[1].voxels, expected
        )
        (mask,) = ibunet.predict(model, scan, tmp_path / "out", orientation="RAS").values()
        assert_same_itk_geometry(mask, scan)
        assert "scan has no orientation" in ibunet.load(model_folder).assess(scan).flags
        with pytest.raises(IbunetError, match="no orientation"):
            ibunet.convert(scan, tmp_path / "series")
    save_forms(root / "imagesTr/c0_0000.nii.gz", IMAGE, None, None, (0, 0))
    assert "no orientation" in str(ibunet.check(root).faults[0])
    assert not ibunet.check(root, orientation="RAS").faults
    with pytest.raises(IbunetError, match="got 'RAR'"):
        ibunet.check(plain_dataset(tmp_path / "other", 1), orientation="RAR")


def test_nifti_of_a_tilted_gantry_opens_in_itk_and_keeps_its_shear(tmp_path):
    files = write_series(tmp_path / "ct", IMAGE, GEOMETRIES["tilted"])
    path = ibunet.convert(tmp_path / "ct", tmp_path / "a.nii.gz")
    sitk.WriteImage(sitk.ReadImage(files), tmp_path / "series.nrrd")
    assert_same_itk_geometry(path, tmp_path / "series.nrrd")
    for affine in (nib.load(path).affine, read_volume(path).affine):
        assert affine == pytest.approx(GEOMETRIES["tilted"], abs=1e-4)


@pytest.mark.parametrize("shift", [5, -5])
def test_surface_distances_respect_shear(tmp_path, shift):
    first, second, affine = *np.zeros((2, 20, 20, 12), np.uint8), GEOMETRIES["tilted"]
    first[10, 10, 4] = second[10, 10 + shift, 6] = 1
    paths = [save(tmp_path / f"{n}.nii.gz", mask, affine) for n, mask in enumerate((first, second))]
    expected_mm = np.linalg.norm(affine[:3, :3] @ [0, shift, 2])
    assert ibunet.evaluate(*paths).mean.hd == pytest.approx(expected_mm, abs=1e-4)


def set_tags(**functions):
    return lambda dataset, index: dataset.update({k: f(index) for k, f in functions.items()})


@pytest.mark.parametrize(
    ("modality", "tags", "edit", "message"),
    [
        ("PT", {"NumberOfSlices": 20, "Units": "GML"}, None, "16 slices, but NumberOfSlices"),
        ("CT", {"ImagesInAcquisition": 32}, None, "16 slices, but ImagesInAcquisition"),
        ("MR", {"SpacingBetweenSlices": 1.25}, None, "only 1 of every 2"),
        ("CT", {"SliceThickness": 1.25}, set_tags(InstanceNumber=lambda i: 2 * i), "1 of every 2"),
    ],
)
def test_tags_that_show_missing_slices_refuse_a_series(tmp_path, modality, tags, edit, message):
    write_series(tmp_path / "scan", IMAGE, modality=modality, edit=edit, **tags)
    with pytest.raises(IbunetError, match=f"{message}.*--allow-missing-slices"):
        read_volume(tmp_path / "scan")
    run("convert", tmp_path / "scan", tmp_path / "a.nii", "--allow-missing-slices")
    assert read_volume(tmp_path / "a.nii").shape == IMAGE.shape


@pytest.mark.parametrize(
    ("modality", "keyword", "values"),
    [
        ("CT", "AcquisitionNumber", (1, 2)),
        ("CT", "AcquisitionTime", ("101500", "101610")),
        ("MR", "AcquisitionNumber", (1, 2)),
        ("MR", "EchoTime", (2.3, 4.6)),
    ],
)
def test_interleaved_acquisitions_are_not_merged(tmp_path, modality, keyword, values):
    write_series(
        tmp_path, IMAGE, modality=modality, edit=set_tags(**{keyword: lambda i: values[i % 2]})
    )
    with pytest.raises(IbunetError, match=f"interleaves the slices of 2 acquisitions.*{keyword}"):
        read_volume(tmp_path)


@pytest.mark.parametrize(
    ("modality", "tags", "edit"),
    [
        ("CT", {}, set_tags(AcquisitionNumber=lambda i: i // 4)),
        ("CT", {"SliceThickness": 1.25}, set_tags(InstanceNumber=lambda i: i + 200)),
        ("CT", {"ImagesInAcquisition": 99, "ImageType": ["DERIVED", "SECONDARY"]}, None),
        ("MR", {"SpacingBetweenSlices": 2.5}, set_tags(AcquisitionNumber=lambda i: i % 2)),
        ("MR", {"ImagesInAcquisition": 48, "NumberOfTemporalPositions": 3}, None),
    ],
    ids=["table positions", "slice gaps", "reformat", "packages", "one phase"],
)
def test_ordinary_series_are_read(tmp_path, modality, tags, edit):
    write_series(tmp_path, IMAGE, modality=modality, edit=edit, **tags)
    assert np.array_equal(read_volume(tmp_path).voxels, IMAGE.astype(np.int16))
