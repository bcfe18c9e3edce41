"""One model trained by two real processes over gloo."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import dice, narrow, raw_dataset, save, scene

import ibunet
from ibunet import IbunetError
from ibunet.training.team import Team, join

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun is stopped by signals")


def torchrun(*arguments):
    launcher = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node", 2]
    meeting = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*map(str, [*launcher, *meeting, *arguments])]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finished(process):
    said = process.communicate(timeout=300)[0]
    assert process.returncode == 0, said
    return said


@pytest.fixture
def train(dataset, tmp_path):
    narrow(ibunet.plan(dataset)).write(tmp_path / "plan.json")
    return "-m", "ibunet", "train", dataset, "--plan", tmp_path / "plan.json", "--device", "cpu"


def test_the_gradients_are_those_of_one_process(dataset, tmp_path):
    cases = [scene(seed) for seed in range(3)]
    for seed, (_, mask) in enumerate(cases):
        mask[: 2 + 3 * seed] = 3
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}
    regions = raw_dataset(tmp_path / "regions", cases, labels=labels, regions_class_order=[1, 2])
    script = Path(__file__).with_name("torchrun_gradients.py")
    assert finished(torchrun(script, dataset, regions, tmp_path / "cache")).count("agrees") == 2


def test_a_stopped_team_resumes_to_the_same_weights(train, tmp_path):
    said = finished(torchrun(*train, "--steps", 60, "-o", tmp_path / "whole"))
    assert said.count("on 2 processes") == said.count("The model is in") == 1
    assert "Warning" not in said, said
    image, reference = scene(99)
    mask = ibunet.load(tmp_path / "whole").predict(ibunet.Volume(image, np.eye(4))).voxels
    assert dice(mask > 0, reference > 0) > 0.8

    again = *train, "--steps", 60, "-o", tmp_path / "parted"
    first = torchrun(*again)
    next(line for line in first.stdout if "expect about" in line)
    first.send_signal(signal.SIGTERM)
    (stopped,) = re.findall(r"Stopped at step (\d+)", first.communicate(timeout=60)[0])
    assert f"Resuming at step {stopped}." in finished(torchrun(*again))
    whole, parted = (tmp_path / name / "weights.safetensors" for name in ("whole", "parted"))
    assert whole.read_bytes() == parted.read_bytes()


def test_timed_folds_with_unlabelled_scans(train, tmp_path):
    save(tmp_path / "more/new.nii.gz", scene(50)[0])
    options = "--time", "2s", "--folds", 2, "--unlabelled", tmp_path / "more"
    assert "Out-of-fold" in finished(torchrun(*train, *options, "-o", tmp_path / "m"))
    assert len(ibunet.load(tmp_path / "m").networks) == 2 and not [*tmp_path.rglob("teacher")]


def test_shares_tile_the_batch_and_impossible_teams_are_refused(monkeypatch):
    shares = [Team(rank, 4).share(9) for rank in range(4)]
    assert [at for share in shares for at in range(share.start, share.stop)] == list(range(9))
    with pytest.raises(IbunetError, match="4 processes cannot share a batch of 2"):
        Team(0, 4).share(2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(IbunetError, match="a card of its own"):
        join("cuda:0,cuda:1")
