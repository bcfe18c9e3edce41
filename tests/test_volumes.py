import gzip
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from helpers import PUBLIC, needs_public_data, oblique, save, scene, stored_as

from ibunet import IbunetError, Volume, read_volume, write_volume
from ibunet.volumes.geometry import Orientation, mask_on_grid
from ibunet.volumes.reading import read_mask, read_scan

VOXELS = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
STORAGES = list(product(permutations(range(3)), product([False, True], repeat=3)))


def with_header(path, **fields):
    """A file whose header holds exactly these fields, which nibabel would not let through."""
    save(path, VOXELS)
    data = path.read_bytes()
    header = nib.Nifti1Header(data[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + data[348:])
    return path


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("channels", [(), (2,)])
def test_round_trip(tmp_path, ending, channels):
    voxels = np.random.default_rng(0).random((*channels, 4, 5, 6), np.float32)
    write_volume(Volume(voxels, oblique()), tmp_path / f"é a.1{ending}")
    (path,) = tmp_path.iterdir()
    volume = read_volume(path.rename(path.with_name(path.name.upper())))
    assert np.array_equal(volume.voxels, voxels)
    assert np.allclose(volume.affine, oblique(), atol=1e-5)


@pytest.mark.parametrize("ending", [".nrrd", ".nhdr", ".mha", ".mhd"])
def test_formats_agree_in_the_world(tmp_path, ending):
    nifti = save(tmp_path / "a.nii.gz", VOXELS, oblique())
    sitk.WriteImage(sitk.ReadImage(nifti), tmp_path / f"a{ending}")
    volume = read_volume(tmp_path / f"a{ending}")
    assert np.array_equal(volume.voxels, VOXELS)
    assert np.allclose(volume.affine, oblique(), atol=1e-4)


@pytest.mark.parametrize("degrees", [(0, 0, 0), (12, -20, 25), (0, 0, 45), (45, 45, 0)])
def test_all_48_storages_turn_to_one_array(degrees):
    affine = oblique(degrees=degrees)
    expected = Orientation.of(affine).view(VOXELS)
    for order, flips in STORAGES:
        voxels, moved = stored_as(VOXELS, affine, order, flips)
        assert np.array_equal(Orientation.of(moved).view(voxels), expected)
        assert np.array_equal(
            mask_on_grid(Volume(voxels, moved), Volume(VOXELS, affine), ""), VOXELS
        )


def test_axes_point_where_their_letters_say():
    lps = np.diag([-1, -1, 1, 1])
    assert np.array_equal(Orientation.of(lps, "SAR").view(VOXELS), VOXELS[::-1, ::-1].T)


def test_the_selected_form_is_used_and_both_forms_are_written_back(tmp_path):
    sheared = oblique()
    sheared[0, 1] += 1e-3
    image = nib.Nifti1Image(VOXELS, None)
    image.set_qform(np.diag([3, 3, 3, 1]), 1)
    image.set_sform(sheared, 2)
    image.header["descrip"] = b"Jane Doe"
    image.to_filename(tmp_path / "a.nii")
    volume = read_volume(tmp_path / "a.nii", orientation="sform")
    assert np.allclose(volume.affine, sheared, atol=1e-6)
    write_volume(volume, tmp_path / "b.nii")
    header = nib.load(tmp_path / "b.nii").header
    assert np.array_equal(header.get_sform(), image.header.get_sform())
    assert np.array_equal(header.get_qform(), image.header.get_qform())
    assert (header["qform_code"], header["sform_code"]) == (1, 2)
    assert b"Jane" not in (tmp_path / "b.nii").read_bytes()


@pytest.mark.parametrize(("unit", "size"), [("meter", 0.002), ("micron", 2000), ("unknown", 2)])
def test_units_become_millimetres_and_are_written_back(tmp_path, unit, size):
    image = nib.Nifti1Image(VOXELS, np.diag([size, size, size, 1]))
    image.header.set_xyzt_units(unit)
    image.to_filename(tmp_path / "a.nii")
    volume = read_volume(tmp_path / "a.nii")
    assert np.allclose(volume.spacing_mm, 2)
    write_volume(volume, tmp_path / "b.nii")
    written = nib.load(tmp_path / "b.nii")
    assert np.allclose(written.affine, image.affine)
    assert written.header.get_xyzt_units()[0] == unit


def test_without_either_form_the_spacing_places_the_voxels(tmp_path):
    pixdim = [1, 2, 3, 4, 1, 1, 1, 1]
    path = with_header(tmp_path / "a.nii", sform_code=0, qform_code=0, pixdim=pixdim)
    assert np.array_equal(read_volume(path).affine, np.diag([2, 3, 4, 1]))


def test_slope_and_intercept_apply(tmp_path):
    path = with_header(tmp_path / "a.nii", scl_slope=2, scl_inter=-1024)
    assert np.array_equal(read_volume(path).voxels, VOXELS * 2 - 1024)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": [3, 10_000, 10_000, 10_000, 1, 1, 1, 1]}, "claims 10000×10000×10000"),
        ({"dim": [3, 900, 900, 900, 1, 1, 1, 1]}, "cut short"),
        ({"dim": [2, 10, 12, 1, 1, 1, 1, 1]}, "not a 3D volume"),
        ({"dim": [3, 10, 12, 1, 1, 1, 1, 1]}, "not a 3D volume"),
        ({"dim": [4, 2, 2, 2, 17, 1, 1, 1]}, "17 channels"),
        (
            {"sform_code": 0, "qform_code": 1, "pixdim": [1, 1, 0, 1, 1, 1, 1, 1]},
            "spacing is 1×0×1",
        ),
        ({"srow_x": [np.nan, 0, 0, 0]}, "not a finite"),
        ({"srow_x": [1, 1, 0, 0], "srow_y": [1, 1, 0, 0]}, "one plane"),
        ({"datatype": 7}, "damaged"),
        ({"magic": b"abc"}, "damaged"),
    ],
)
def test_bad_headers_are_refused(tmp_path, fields, message):
    with pytest.raises(IbunetError, match=message) as refusal:
        read_volume(with_header(tmp_path / "a.nii", **fields))
    assert "a.nii" in str(refusal.value)


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".nrrd", ".mha"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_truncated_files_are_refused(tmp_path, ending, share):
    path = tmp_path / f"a{ending}"
    write_volume(Volume(scene(0)[0], np.eye(4)), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(IbunetError, match="cut short"):
        read_volume(path)


def test_a_flipped_bit_fails_the_checksum(tmp_path):
    data = bytearray(gzip.compress(save(tmp_path / "a.nii", scene(0)[0]).read_bytes(), 0))
    data[2000] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(data)
    with pytest.raises(IbunetError, match="CRC"):
        read_volume(tmp_path / "a.nii.gz")


@pytest.mark.parametrize(("extra", "channels"), [((1,), 1), ((2,), 2), ((1, 3), 3)])
def test_further_axes_are_channels(tmp_path, extra, channels):
    voxels = np.random.default_rng(0).random((4, 5, 6, *extra), np.float32)
    scan = read_scan([save(tmp_path / "a.nii", voxels)])
    assert np.array_equal(scan.voxels, np.moveaxis(voxels.reshape(4, 5, 6, channels), 3, 0))


def test_channels_are_resampled_by_their_affines(tmp_path):
    def ramp(shape, affine):
        world = nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
        return (world @ [1.0, 2.0, -3.0]).astype(np.float32)

    fine, coarse = oblique(), np.diag([-3.0, 3, 3, 1])
    coarse[:3, 3] = fine[:3, 3] + [30, -30, -30]
    first = save(tmp_path / "a.nii", ramp((6, 7, 8), fine), fine)
    second = save(tmp_path / "b.nii", ramp((20, 20, 20), coarse), coarse)
    assert np.allclose(*read_scan([first, second]).voxels, atol=1e-3)
    coarse[0, 3] += 300
    with pytest.raises(IbunetError, match=r"c\.nii.*does not overlap"):
        read_scan([first, save(tmp_path / "c.nii", VOXELS, coarse)])


@pytest.mark.parametrize(("shift", "accepted"), [(1e-6, True), (1, False), (300, False)])
def test_a_mask_must_lie_on_its_scan(shift, accepted):
    moved = oblique()
    moved[0, 3] += shift
    arguments = Volume(VOXELS, moved), Volume(VOXELS, oblique()), "its scan"
    if accepted:
        assert np.array_equal(mask_on_grid(*arguments), VOXELS)
    else:
        with pytest.raises(IbunetError, match=f"{shift}.0 mm apart"):
            mask_on_grid(*arguments)


def test_float_labels_are_rounded(tmp_path):
    voxels = np.resize(np.float32([0, 0.9882, 2.0235]), (3, 3, 3))
    assert np.array_equal(read_mask(save(tmp_path / "a.nii", voxels)).voxels, np.rint(voxels))


@pytest.mark.parametrize(("value", "message"), [(0.5, "0.5"), (np.nan, "nan"), (-1, "from -1")])
def test_other_labels_are_refused(tmp_path, value, message):
    with pytest.raises(IbunetError, match=message):
        read_mask(save(tmp_path / "a.nii", np.resize(np.float32([0, 1, value]), (3, 3, 3))))


@needs_public_data
@pytest.mark.parametrize("name", ["anatomical.nii", "example4d.nii.gz", "example_nifti2.nii.gz"])
def test_public_files_read_as_in_nibabel(name):
    path = PUBLIC / "formats" / "nibabel" / name
    volume, image = read_volume(path), nib.load(path)
    assert np.allclose(np.moveaxis(volume.channels, 0, -1).squeeze(), image.get_fdata())
    assert np.allclose(volume.affine, image.affine)
