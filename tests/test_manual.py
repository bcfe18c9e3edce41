"""The manual's commands and Python, run in order on toy data, with thin networks and two steps."""

import inspect
import re
import shlex
import shutil
from pathlib import Path

import dicoms
import nnunets
import numpy as np
import pytest
import typer
from helpers import plain_dataset, run, save, scene, train_small

import ibunet
from ibunet.cli.app import app
from ibunet.planning.topology import Topology
from ibunet.training import job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# What only a test of its own can run; here, at most its options are checked.
ELSEWHERE = (
    "python3 -m venv|scripts/test"  # test_packaging
    "|torchrun "  # test_torchrun
    "|.* --slurm "  # test_workers
    "|export nnUNet_extTrainer|nnUNetv2_"  # test_nnunet
    "|ibunet download"  # test_download
)
MEASURED = "results.md", "performance.md"  # their commands take hours, on public data

pytestmark = pytest.mark.filterwarnings("ignore::ibunet.IbunetWarning")


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def lay_out(page):
    """The files that a page speaks of."""
    data = plain_dataset(Path("data"), 5)
    for name in ("test", "other-data", "references"):
        plain_dataset(Path(name), 2)
    for copy in ("new-scans", "their-masks", "a", "b"):
        source = "images" if "scans" in copy else "masks"
        shutil.copytree(Path("data" if len(copy) == 1 else "references", source), copy)
    save(Path("more-scans/new.nii.gz"), scene(50)[0])
    for name, kind in (("scan", "images"), ("mask", "masks")):
        shutil.copy(data / kind / "c0.nii.gz", f"{name}.nii.gz")
    if page in ("prediction.md", "compatibility.md", "explain.md", "onnx.md"):
        train_small(data, "model")
        train_small(data, "plain", ib=False)
    elif page == "studies.md":
        shutil.copytree("their-masks", "masks")
    elif page == "clusters.md":
        Path("study.toml").write_text('dataset = "data"\nsplit.folds = 2\n[[models]]\nname = "a"')
    elif page in ("dicom.md", "python.md"):
        lay_out_dicom()
        for index in range(5):  # the model of `data` predicts a CT series
            save(data / f"images/c{index}.nii.gz", scene(index)[0] - 200)
    elif page == "nnunet.md":
        nnunets.prepare(Path.cwd(), [*map(scene, range(5))])
        nnunets.train(Path.cwd(), [0], "nnUNetTrainer", steps=1)
        for folder in Path().glob(f"nnUNet_*/{nnunets.NAME}"):
            folder.rename(folder.with_name("Dataset001_Mine"))


def lay_out_dicom():
    for seed, folder in enumerate(["export/p0", "export/p1", "new-patients/p2"]):
        image, outer, inner = dicoms.boxes(seed)
        files = dicoms.write_series(Path(folder, "ct"), image - 200, **dicoms.patient(seed))
        drawn = {"Prostate": dicoms.block(*outer), "GTV" if seed else "GTVp": dicoms.block(*inner)}
        dicoms.write_rtstruct(Path(folder, "RS.dcm"), files[0], drawn)
    shutil.copytree("new-patients/p2", ".", dirs_exist_ok=True)
    ibunet.convert("scan.nii.gz", "pet", modality="MR")
    scan = ibunet.read_volume("ct")
    Path("mask.nii.gz").unlink()
    ibunet.write_volume(ibunet.Volume(np.uint8(scan.voxels > -50), scan.affine), "mask.nii.gz")


def parse(words):
    """Hold a command to the program's options."""
    group = typer.main.get_command(app)
    group.commands[words[0]].make_context(words[0], words[1:])


def follow(line, only_parse):
    words = shlex.split(line, comments=True)
    if script := next((word for word in words if word.startswith("benchmarks/")), None):
        source = (ROOT / script).read_text("utf-8")
        assert all(f'"{word}"' in source for word in words if word.startswith("-"))
    elif only_parse or re.match(ELSEWHERE, line):
        if starts := [at for at, word in enumerate(words) if Path(word).name == "ibunet"]:
            parse(words[starts[-1] + 1 :])
    else:
        assert words[0] == "ibunet", line
        command, target = (words[1:-2], words[-1]) if ">" in words else (words[1:], None)
        said = run(*command).stdout
        if target:  # with the edit that the page asks for
            said = said.replace("Task04_Hippocampus", "data").replace("[8, 16, 24]", "[2]")
            Path(target).write_text(said.replace("draws = 3", "draws = 1"))


@pytest.mark.parametrize("page", [*filter(blocks, PAGES)], ids=lambda page: page.name)
def test_the_page_can_be_followed(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Topology, "widths", property(lambda self: (8,) * len(self.strides)))
    monkeypatch.setattr(job, "default_steps", lambda *_: 2)
    monkeypatch.delenv("nnUNet_preprocessed", raising=False)
    lay_out(page.name)
    names = {}
    for language, code in blocks(page):
        if language == "python":
            exec(re.sub(r"steps=\d+", "steps=2", code), names)
        else:
            for line in code.replace("\\\n", "").splitlines():
                follow(line, page.name in MEASURED)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text("utf-8") if anchor else "", re.M)
        slugs = {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}
        assert not anchor or anchor in slugs, f"{target}#{anchor}"


def test_the_api_page_has_every_function_with_its_options():
    page = (ROOT / "docs/python.md").read_text("utf-8")
    for name in ibunet.__all__:
        if inspect.isfunction(function := getattr(ibunet, name)):
            listed = re.search(rf"^\| `{name}\((.*?)\)`", page, re.M)[1]
            options = set(inspect.signature(function).parameters) - {"progress"}
            assert {word.partition("=")[0] for word in listed.split(", ")} == options
