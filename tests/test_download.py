"""Downloads, from a server of the test's own on the loopback address."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
from helpers import plain_dataset, run
from monai.apps import DecathlonDataset

import ibunet
from ibunet.datasets import download

PUBLISHED = dict(download.TASKS), download.HOST


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """Served in place of the heart task."""
    served = plain_dataset(tmp_path / "served/Task02_Heart", 2).parent
    path = Path(shutil.make_archive(served / "Task02_Heart", "tar", served, "Task02_Heart"))
    task = download.TASKS["heart"]._replace(md5=hashlib.md5(path.read_bytes()).hexdigest())
    with HTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setitem(download.TASKS, "heart", task)
        yield path
        server.shutdown()


def test_a_task_arrives_whole_with_its_licence(archive, tmp_path):
    out = tmp_path / "out"
    assert "CC BY-SA 4.0" in run("download", "heart", "-o", out).stderr
    assert [path.name for path in out.iterdir()] == ["Task02_Heart"]
    assert len(ibunet.check(out / "Task02_Heart").cases) == 2
    assert "exists already" in run("download", "heart", "-o", out, status=1).stderr


@pytest.mark.parametrize(("fault", "message"), [("cut", "checksum"), ("gone", "404")])
def test_a_bad_download_leaves_nothing(archive, tmp_path, fault, message):
    archive.write_bytes(archive.read_bytes()[:-600]) if fault == "cut" else archive.unlink()
    with pytest.raises(ibunet.IbunetError, match=message):
        ibunet.download("heart", tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_an_unknown_task_is_refused(archive):
    assert "hippocampus or prostate" in run("download", "liver", status=1).stderr


def test_addresses_and_checksums_are_those_that_monai_publishes():
    tasks, host = PUBLISHED
    for task in tasks.values():
        assert DecathlonDataset.resource[task.folder] == f"{host}/{task.folder}.tar"
        assert DecathlonDataset.md5[task.folder] == task.md5
