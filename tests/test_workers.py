"""Folds, studies and scans spread over real processes: submitit's local ones, and Slurm's."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cluster
import psutil
import pytest
import torch
from cluster import needs_slurm, output, until
from dicoms import write_export
from helpers import narrow, run, save, scene, train_small

import ibunet
from ibunet import IbunetError, devices
from ibunet.outputs import lock_directory
from ibunet.workers.jobs import LocalJob
from ibunet.workers.pool import Workers
from ibunet.workers.task import Task

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*only background"),
    pytest.mark.skipif(sys.platform == "win32", reason="submitit needs POSIX signals"),
]
STEPS = 250  # enough that both jobs are still training when they are stopped
STUDY = """
dataset = "{dataset}"
seeds = [0, 1]
[split]
folds = 2
[[models]]
name = "thin"
steps = 2
plan_changes.widths = [4, 4, 4]
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with cluster.slurm(tmp_path_factory.mktemp("slurm")):
        yield {"cpus-per-task": 1, "mem": "8G"}


def files(folder, pattern):
    found = {path.relative_to(folder): path.read_bytes() for path in folder.rglob(pattern)}
    assert found
    return found


def training(out):
    """The workers' journals, once a network has taken a step."""
    return [
        path
        for path in out.glob(".jobs/*/*.jsonl")
        if '"Fold ' in path.read_text().replace('"note", "Fold', "")
    ]


def processes(out):
    everyone = psutil.process_iter(["cmdline"])
    commands = {process: process.info["cmdline"] or [""] for process in everyone}
    return [
        process
        for process, command in commands.items()
        if "submitit.core._submit" in command
        and "srun" not in command[0]
        and str(out) in command[-1]
    ]


@pytest.fixture(scope="module")
def folds(dataset, tmp_path_factory):
    """Trained by one process, left alone."""
    out = tmp_path_factory.mktemp("alone") / "model"
    train_small(dataset, out, folds=2, steps=STEPS)
    return out


@pytest.mark.xdist_group("folds")
def test_folds_survive_ctrl_c_and_preemption_and_equal_one_processs(dataset, folds, tmp_path):
    out = tmp_path / "model"
    narrow(ibunet.plan(dataset)).write(tmp_path / "plan.json")
    train = ["train", dataset, "-o", out, "--plan", tmp_path / "plan.json", "--folds", 2]
    train = [*map(str, train), "--steps", str(STEPS), "--device", "cpu,cpu"]

    def start():
        return subprocess.Popen(
            [sys.executable, "-m", "ibunet", *train],
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    first = start()
    until(lambda: len(training(out)) == 2)
    os.killpg(first.pid, signal.SIGINT)
    said = first.communicate()[1]
    assert first.returncode == 130 and "Traceback" not in said and not processes(out)
    assert list(out.glob("*/checkpoint.safetensors"))

    old, second = training(out), start()
    journal = until(
        lambda: [path for path in training(out) if path not in old] if not old[0].exists() else None
    )[0]
    processes(journal.parent)[0].send_signal(signal.SIGUSR2)
    said = second.communicate()[1]
    assert second.returncode == 0 and "Stopped at step" in said, said
    assert files(out, "*.safetensors") == files(folds, "*.safetensors")
    assert (
        files(out, "[mc]*.[jc]s*") == files(folds, "[mc]*.[jc]s*") and not (out / ".jobs").exists()
    )


def test_scans_are_spread_and_a_preempted_worker_repeats_none(model_folder, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    for seed in range(12):
        save(scans / f"s{seed:02}.nii.gz", scene(seed, (40, 40, 40))[0] - 2000 * (seed == 3))
    (scans / "s05.nii.gz").write_bytes(b"damaged")

    def predict(out, device):
        with pytest.raises(IbunetError, match=r"(?s)(?=.*s03.*another modality)(?=.*s05)"):
            ibunet.predict(model_folder, scans, out, device=device)

    def preempt():
        journal = until(
            lambda: [p for p in out.glob(".jobs/*/*.jsonl") if "report" in p.read_text()]
        )[0]
        name = journal.read_text().partition('"report", "')[2][:3]
        written = (out / f"{name}.nii.gz").stat().st_ino
        processes(journal.parent)[0].send_signal(signal.SIGUSR2)
        until(lambda: "Requeued" in "".join(p.read_text() for p in journal.parent.glob("*.out")))
        return out / f"{name}.nii.gz", written

    predict(tmp_path / "alone", "cpu")
    with ThreadPoolExecutor(1) as beside:
        preempting = beside.submit(preempt)
        predict(out, "cpu,cpu")
    mask, written = preempting.result()
    assert mask.stat().st_ino == written
    assert files(out, "*.nii.gz") == files(tmp_path / "alone", "*.nii.gz")
    ours, alone = (
        sorted((f / "predictions.csv").read_text().splitlines()) for f in (out, tmp_path / "alone")
    )
    assert ours == alone and len(ours) == 1 + 2 * 10


def test_dicom_cases_travel_to_jobs(tmp_path):
    write_export(tmp_path / "export", 2)
    model = tmp_path / "model"
    train_small(tmp_path / "export", model, folds=2, device="cpu,cpu")
    masks = ibunet.predict(
        model, tmp_path / "export", tmp_path / "out", format="seg", device="cpu,cpu"
    )
    assert len(masks) == 2 and all(path.is_file() for path in masks.values())


def test_a_spread_study_equals_one_in_turn(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("ibunet.studies.folder.write_report", lambda *_: None)
    (tmp_path / "study.toml").write_text(STUDY.format(dataset=dataset.as_posix()))
    for name, device in (("alone", "cpu"), ("spread", "cpu,cpu")):
        result = run("study", tmp_path / "study.toml", "-o", tmp_path / name, "--device", device)
        assert "Run 4 of 4" in result.stderr
    for pattern in ("*.safetensors", "scores.csv", "tables.md"):
        assert files(tmp_path / "spread", pattern) == files(tmp_path / "alone", pattern)


def test_a_killed_job_is_named_with_its_log_and_a_live_one_holds_the_folder(tmp_path):
    def work(items, post):
        if items == ["dies"]:
            os.kill(os.getpid(), 9)
        try:  # as a second command would, had the first one died
            with lock_directory(tmp_path):
                pass
        except ibunet.IbunetError as refusal:
            post.report("second", str(refusal))

    said = {}
    with pytest.raises(IbunetError, match="ended before its work was done") as caught:
        Workers.of("cpu,cpu").spread(work, ["dies", "lives"], tmp_path, print, said.__setitem__)
    assert caught.value.file.is_file() and "Another run is writing" in said["second"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--device", "cpu,cpu"], "start the command by torchrun"),
        (["--device", "cpu,cuda:99"], "'cuda:99' is not available"),
        (["--slurm", "jobs=none"], "no number of jobs"),
        (["--slurm", "nodes=2"], "sets Slurm's nodes itself"),
        (["--slurm", "partition gpu"], "no option of sbatch"),
        (["--slurm", "qos=a\nrm"], "no option of sbatch"),
        (["--slurm", "jobs=2", "--device", "cuda:1"], "Slurm chooses the cards"),
        (["--slurm", "jobs=2"], "commands are not here"),
    ],
)
def test_refusals(dataset, tmp_path, monkeypatch, options, message):
    monkeypatch.setenv("PATH", "")
    assert message in run("train", dataset, "-o", tmp_path / "m", *options, status=1).stderr
    assert not (tmp_path / "m").exists()


def test_slurms_defaults_give_way_and_its_memory_is_respected(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    workers = Workers.of(
        "auto", {"--gpus-per-node": "a100:1", "mem-per-cpu": "2G", "exclusive": ""}
    )
    assert workers.device.type == "cuda" and workers.slurm.options == {
        "requeue": True,
        "time": "4:00:00",
        "cpus_per_task": "4",
        "gpus_per_node": "a100:1",
        "mem_per_cpu": "2G",
        "exclusive": True,
    }
    assert Workers.of("auto", {}).slurm.options["gres"] == "gpu:1"
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    assert devices.free_bytes(torch.device("cpu")) < 100 * 2**20


def test_a_local_job_sees_only_its_own_card(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,GPU-7")
    task = Task(lambda *_: os.environ["CUDA_VISIBLE_DEVICES"], [], "cpu", tmp_path)
    job = LocalJob(task, torch.device("cuda:1"), 1)
    until(lambda: not job.running())
    assert job.outcome() == "GPU-7"


@needs_slurm
@pytest.mark.xdist_group("folds")
def test_slurm_preempts_and_the_folds_resume(slurm, dataset, folds, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr("ibunet.workers.jobs._ASKING_SECONDS", 0.5)
    caplog.set_level("INFO", "ibunet")
    out = tmp_path / "model"

    def preempt():
        """One job is to be requeued by Slurm, and the other to be submitted again by us."""
        until(lambda: len(training(out)) == 2)
        first, _ = output("squeue", "--noheader", "--format=%i").split()
        output("scontrol", "requeue", first)
        output("sbatch", "-p", "urgent", "-c", "2", "-o", os.devnull, "--wrap", "true")
        until(lambda: "PREEMPTED" in output("squeue", "--states=all", "--format=%T"))
        until(lambda: "PENDING" in output("squeue", "--jobs", first, "--format=%T"))
        output("scontrol", "update", f"JobId={first}", "StartTime=now")

    with ThreadPoolExecutor(1) as beside:
        preempting = beside.submit(preempt)
        train_small(dataset, out, folds=2, steps=STEPS, slurm=slurm | {"partition": "cancelled"})
    preempting.result()
    assert "Resuming at step" in caplog.text and caplog.text.count("Submitted") == 4
    assert files(out, "*.safetensors") == files(folds, "*.safetensors")
    assert ibunet.load(out).card == ibunet.load(folds).card

    with pytest.raises(IbunetError, match=r"Slurm refused the job: .*[Ii]nvalid partition"):
        ibunet.predict(out, dataset, tmp_path / "masks", device="cpu", slurm={"partition": "no"})
