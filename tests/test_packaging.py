"""What pip installs, in new environments outside the checkout. It needs a package index."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from helpers import dice, scene

import ibunet
from ibunet.extras import EXTRAS

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it uses a POSIX venv and bash")


def call(*command, status=0, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.install
def test_a_wheel_and_a_git_url_each_run_the_demo_and_predict(model_folder, tmp_path, monkeypatch):
    repository = tmp_path / "repository"  # of the working tree, which may not be committed yet
    shutil.copytree(ROOT / "src", repository / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "CITATION.cff", "CHANGELOG.md"):
        shutil.copy(ROOT / name, repository)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for step in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "all"]):
        call("git", *step, cwd=repository)
    monkeypatch.chdir(tmp_path)
    for name in ("PYTHONPATH", "TRITON_INTERPRET"):
        monkeypatch.delenv(name, raising=False)
    image, reference = scene(99, values=(100, 2035))
    for name in ("scan.nii.gz", "scan.nrrd"):
        ibunet.write_volume(ibunet.Volume(image, np.eye(4)), name)

    def works(venv):
        assert "lesion" in call(f"{venv}/bin/ibunet", "demo", f"{venv}-demo", "--steps", 1)
        call(f"{venv}/bin/ibunet", "predict", model_folder, "scan.nii.gz", "-o", f"{venv}-masks")
        mask = ibunet.read_volume(f"{venv}-masks/scan.nii.gz").voxels
        assert dice(mask == 2035, reference == 2035) > 0.85
        home = call(f"{venv}/bin/ibunet", "nnunet-trainer").strip()
        assert Path(home, "nnUNetTrainerIB.py").is_file() and f"{venv}/lib" in home

    call(sys.executable, "-m", "pip", "wheel", "--no-deps", repository)
    (wheel,) = tmp_path.glob("*.whl")
    shipped = {Path(name).name for name in zipfile.ZipFile(wheel).namelist()}
    assert {"py.typed", "CITATION.cff", "CHANGELOG.md", "page.html", "few-scans.toml"} <= shipped
    call(sys.executable, "-m", "venv", "wheel")
    torch = f"torch=={version('torch').partition('+')[0]}"
    call("wheel/bin/pip", "install", "--no-compile", torch, wheel)
    works("wheel")

    Path("study.toml").write_text(
        'dataset = "."\nsplit.folds = 2\ncorruptions.blur = [1]\n[[models]]\nname = "a"'
    )
    needing = {
        "itk": ("predict", model_folder, "scan.nii.gz", "-o", "none", "--format", "nrrd"),
        "onnx": ("export", model_folder, "-o", "none.onnx"),
        "corruptions": ("study", "study.toml", "-o", "none"),
        "dicom": ("convert", "scan.nii.gz", "series"),
    }
    for extra, command in needing.items():
        said = call("wheel/bin/ibunet", *command, status=1)
        assert f'pip install "ibunet[{extra}]"' in said and "Traceback" not in said
    assert not [*tmp_path.glob("none*")]
    call(*shlex.split("wheel/bin/" + re.search("pip install .*", said)[0]), "--no-compile")
    call("wheel/bin/ibunet", *needing["dicom"])

    # The second environment borrows the first one's libraries, to spare installing PyTorch again.
    call("wheel/bin/pip", "uninstall", "--yes", "ibunet")
    call(sys.executable, "-m", "venv", "--without-pip", "git")
    (libraries,), (own,) = (
        tmp_path.glob(f"{venv}/lib/*/site-packages") for venv in ("wheel", "git")
    )
    (own / "libraries.pth").write_text(str(libraries))
    call("git/bin/python", "-m", "pip", "install", f"git+{repository.as_uri()}")
    works("git")


def test_the_extras_and_the_version_are_the_same_everywhere():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for name, (_, modules) in EXTRAS.items():
        assert {re.match(r"\w+", needed)[0] for needed in extras[name]} == set(modules)
    assert extras["all"] == [f"ibunet[{','.join(sorted(EXTRAS))}]"]
    assert f"\nversion: {ibunet.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {ibunet.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.skipif(not shutil.which("bash"), reason="there is no bash")
@pytest.mark.parametrize(
    ("typed", "offered"), [("imp", "import-nnunet"), ("train --bac", "--backbone")]
)
def test_bash_completes_commands_and_options(typed, offered):
    script = (
        'eval "$(ibunet --show-completion)"; '
        f"COMP_WORDS=(ibunet {typed}); COMP_CWORD={len(typed.split())}; "
        '_ibunet_completion ibunet; echo "${COMPREPLY[@]}"'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    assert call("bash", "-c", script, env=os.environ | {"PATH": path}).split() == [offered]
