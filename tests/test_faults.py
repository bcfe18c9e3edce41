"""Damaged and oversized files: a refusal or a result, never a traceback, a hang or a crash."""

import gzip
import subprocess
import sys
import textwrap

import nibabel as nib
import numpy as np
import pytest
from dicoms import GEOMETRIES, awkward_mask, item, write_rtstruct, write_series
from helpers import raw_dataset, save, scene
from pydicom import dcmread, uid
from test_dicom_scans import as_lossless_jpeg, multiframe
from test_structures import SEGMENTS
from test_suv import DRUG, TAGS

import ibunet
from ibunet import IbunetError, Volume, read_volume
from ibunet.datasets.cases import case_names
from ibunet.datasets.layouts import open_dataset
from ibunet.inference.table import update_predictions_table
from ibunet.planning.plan import Plan
from ibunet.studies.design import examples, read_design

ROUNDS = 150
MASK = awkward_mask()
ODD = [
    b"-1",
    b"0",
    b"1e308",
    b"nan",
    b"\\",
    b"99999999",
    b"\xff\xff\xff\x7f",
    b"\0\0\0\0",
    b'"',
    b"\n",
]


def mutations(data, rounds=ROUNDS):
    """Cut, flipped, overwritten and spliced, mostly in the header."""
    rng = np.random.default_rng(len(data) // 64)
    for _ in range(rounds):
        changed = bytearray(data)
        for _ in range(rng.integers(1, 4)):
            at = int(rng.integers(min(len(changed), rng.choice([1500, 10**9])) + 1))
            odd = ODD[rng.integers(len(ODD))]
            kind = rng.choice(["cut", "byte", "odd", "insert"], p=[0.05, 0.45, 0.4, 0.1])
            new, length = {
                "cut": (b"", len(changed)),
                "byte": (rng.bytes(1), 1),
                "odd": (odd, len(odd)),
                "insert": (odd, 0),
            }[kind]
            changed[at : at + length] = new
        yield bytes(changed)


def fuzz(path, read, pack=bytes, data=None):
    read()
    refused = 0
    for changed in mutations(data or path.read_bytes()):
        path.write_bytes(pack(changed))
        try:
            read()
        except IbunetError as error:
            refused += bool(str(error))
    assert refused or path.name == "cases.txt"


@pytest.mark.parametrize("kind", ["CT", "PT", "JPEG-LS", "JPEG 2000", "JPEG", "multiframe"])
def test_fuzzed_slices(tmp_path, kind):
    drug = {"RadiopharmaceuticalInformationSequence": [item(**DRUG)]}
    syntax = {"JPEG-LS": uid.JPEGLSLossless, "JPEG 2000": uid.JPEG2000Lossless}.get(kind)
    voxels = np.random.default_rng(0).integers(0, 9, (32, 32, 3))
    if kind == "multiframe":
        file = multiframe(tmp_path)
    elif kind == "JPEG":
        file = as_lossless_jpeg(write_series(tmp_path, voxels))
    elif kind == "PT":
        file = write_series(tmp_path, voxels, modality="PT", **TAGS | drug)[1]
    else:
        file = write_series(tmp_path, voxels, edit=syntax and (lambda d, _: d.compress(syntax)))[1]
    fuzz(file, lambda: [case.scan() for case in open_dataset(tmp_path).cases if case.images])


def test_a_jpeg_stream_that_claims_another_precision_or_size(tmp_path):
    file = as_lossless_jpeg(write_series(tmp_path, MASK))
    whole = file.read_bytes()
    at = whole.index(b"\xff\xc3") + 4
    for claim in (b"\x57", b"\x10\xff\xff\xff\xff", b"\x10\x00\x02"):
        file.write_bytes(whole[:at] + claim + whole[at + len(claim) :])
        with pytest.raises(IbunetError, match="damaged"):
            read_volume(tmp_path)


@pytest.mark.parametrize("name", ["a.seg.dcm", "a.rtstruct.dcm", "a.seg.nrrd", "a.nii", "a.nii.gz"])
def test_fuzzed_masks(tmp_path, name):
    write_series(tmp_path / "ct", MASK)
    scan, path = read_volume(tmp_path / "ct"), tmp_path / name
    ibunet.write_volume(Volume(MASK, scan.affine, segments=SEGMENTS), path, like=scan)
    zipped = (gzip.compress, gzip.decompress(path.read_bytes())) if name.endswith("gz") else ()

    def read():
        read_volume(path, like=Volume(MASK, scan.affine))
        ibunet.write_volume(read_volume(path, like=scan), tmp_path / "b.rtstruct.dcm")

    fuzz(path, read, *zipped)


def test_fuzzed_texts(tmp_path, dataset):
    raw_dataset(tmp_path / "raw", [scene(0)])
    ibunet.plan(dataset).write(tmp_path / "plan.json")
    texts = {
        "cases.txt": "case;site\nc0;a\nc1;b\n",
        "table.csv": "case,image_t2,mask,patient\na,a.nii.gz,m.nii.gz,anna\nb,b,m,ben\n",
        "study.toml": examples()["corruptions"],
        "predictions.csv": "case,confidence,label,value,volume_ml,label_confidence,mask,scan\n"
        "a,0.5,GTV,1,3.2,0.5,a.nii.gz,in/a.nii.gz\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    for name, read in {
        "cases.txt": case_names,
        "table.csv": open_dataset,
        "study.toml": read_design,
        "predictions.csv": lambda path: update_predictions_table(path.parent),
        "plan.json": Plan.read,
        "raw/dataset.json": open_dataset,
    }.items():
        fuzz(tmp_path / name, lambda name=name, read=read: read(tmp_path / name))


def capped(code, folder, gigabytes):
    """Run in a process that may add only so much memory, and is stopped if it hangs."""
    start = f"""
        import resource, psutil, numpy as np, ibunet, ibunet.conversion, ibunet.volumes.itk
        import ibunet.volumes.dicom.masks, ibunet.comparisons.masks
        cap = psutil.Process().memory_info().vms + int({gigabytes} * 2**30)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    """
    command = [sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(code)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")


@linux
def test_what_is_past_a_limit_is_refused_before_it_is_allocated(tmp_path):
    ct = write_series(tmp_path / "ct", MASK)[0]
    write_series(tmp_path / "huge", MASK, edit=lambda d, _: d.update({"Rows": 60_000}))
    header = nib.Nifti2Header()
    header.set_data_shape((10**4,) * 3)
    (tmp_path / "voxels.nii").write_bytes(header.binaryblock + bytes(99))
    save(tmp_path / "channels.nii.gz", np.zeros((2, 2, 2, 17), np.uint8))
    save(tmp_path / "labels.nii.gz", np.arange(MASK.size).reshape(MASK.shape), GEOMETRIES["axial"])
    (tmp_path / "voxels.seg.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 10000 10000 10000\nencoding: raw\n\n"
    )
    write_rtstruct(tmp_path / "regions.dcm", ct, {f"r{n}": [] for n in range(1001)})
    ibunet.write_volume(Volume(MASK, GEOMETRIES["axial"]), tmp_path / "a.seg.dcm", like=ct)
    for name, change in {
        "frames.dcm": lambda seg: seg.update({"NumberOfFrames": 10**9}),
        "rows.dcm": lambda seg: seg.update({"Rows": 65535, "Columns": 65535}),
        "far.dcm": lambda seg: (
            seg.PerFrameFunctionalGroupsSequence[0]
            .PlanePositionSequence[0]
            .update({"ImagePositionPatient": [0, 0, 1e9]})
        ),
    }.items():
        change(seg := dcmread(tmp_path / "a.seg.dcm"))
        seg.save_as(tmp_path / name)
    causes = {
        **dict.fromkeys(["huge", "voxels.nii", "voxels.seg.nrrd", "rows.dcm", "far.dcm"], "limits"),
        "channels.nii.gz": "the limit is 16",
        "labels.nii.gz": "the limit is 1000",
        "regions.dcm": "the limit is 1000",
        "frames.dcm": "claims 1000000000 frames",
    }
    code = f"""
        for name in {list(causes)}:
            try:
                ibunet.convert(name, "out.seg.dcm", like=None if name == "huge" else "ct")
            except ibunet.IbunetError as error:
                print(error)
    """
    lines = capped(code, tmp_path, 0.5)
    assert [c in line for c, line in zip(causes.values(), lines, strict=True)] == [True] * 9, lines


@linux
@pytest.mark.parametrize("overlap", [False, True])
def test_many_structures_fit_a_memory_that_one_mask_for_each_would_not(tmp_path, overlap):
    write_series(tmp_path / "ct", np.zeros((256, 256, 60)))
    code = f"""
        scan = ibunet.read_volume("ct")
        mask = np.zeros(scan.shape, np.uint16, order="F")
        for at in range(1000):
            mask[at % 50 * 5 :, at // 50 * 12 :, at % 60][:3, :3] = at + 1
        shared = (1000,) * {overlap}
        segments = [ibunet.Segment(f"s{{n}}", (n, *shared[: n < 3])) for n in range(1, 1001)]
        for name in ("a.seg.dcm", "a.rtstruct.dcm", "a.seg.nrrd"):
            ibunet.write_volume(ibunet.Volume(mask, scan.affine, scan.header, segments), name)
            back = ibunet.read_volume(name, like=scan)
            print(np.array_equal(back.voxels[mask < 1000], mask[mask < 1000]), len(back.segments))
    """
    assert capped(code, tmp_path, 1) == ["True 1000"] * 3  # a mask for each takes 3.7 GiB


@linux
def test_a_full_disk_leaves_no_part_of_a_file_and_spoils_no_earlier_one(tmp_path):
    noise = np.random.default_rng(0).integers(0, 3, (64, 64, 9))
    write_series(tmp_path / "ct", noise)
    save(tmp_path / "mask.nii", noise.astype(np.uint8), GEOMETRIES["axial"])
    names = ["a.seg.dcm", "a.rtstruct.dcm", "a.seg.nrrd", "a.nii.gz", "a.mha", "a.nrrd"]
    for name in names:
        ibunet.convert(tmp_path / "mask.nii", tmp_path / name, like=tmp_path / "ct")
    earlier = [(tmp_path / name).read_bytes() for name in names]
    code = f"""
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
        for name in {[*names, "series"]}:
            try:
                ibunet.convert("mask.nii", name, like="ct", overwrite=True)
            except ibunet.IbunetError as error:
                print(error)
    """
    assert ["cannot be written" in line for line in capped(code, tmp_path, 1)] == [True] * 7
    assert {path.name for path in tmp_path.iterdir()} == {"ct", "mask.nii", *names}
    assert [(tmp_path / name).read_bytes() for name in names] == earlier


def test_nifti_work_needs_no_dicom_library(dataset, model_folder, tmp_path):
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['pydicom', 'highdicom', 'SimpleITK']))\n"
        f"import ibunet; ibunet.check({str(dataset)!r})\n"
        f"ibunet.predict({str(model_folder)!r}, {str(dataset)!r}, 'out', device='cpu')\n"
        f"assert ibunet.evaluate('out', {str(dataset)!r}).mean.dice > 0.5"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
