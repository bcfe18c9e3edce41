"""The report and the tables, on masks from any tool."""

import csv
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from bs4 import BeautifulSoup
from helpers import raw_dataset, run, save, scene

import ibunet
from ibunet import IbunetError
from ibunet.comparisons.tables import Table
from ibunet.comparisons.worst import draw_worst

HOSTILE = "<script>$^$"


@pytest.fixture
def masks(tmp_path):
    """Six cases, and two tools: one is a voxel off, the other by more with each case."""
    cases = [scene(seed) for seed in range(6)]
    raw_dataset(tmp_path / "data", cases, labels={"background": 0, HOSTILE: 1, "=1+1": 2})
    for index, (_, mask) in enumerate(cases):
        save(tmp_path / f"near/masks/c{index}.nii.gz", np.roll(mask, 1, 0))
        save(tmp_path / f"far/masks/c{index}.nii.gz", np.roll(mask, 2 + index, 0))
    return tmp_path


def page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def test_compare_reports_what_evaluate_scores(masks):
    near, far, data = masks / "near/masks", masks / "far/masks", masks / "data"
    printed = run("compare", near, far, data, "-o", masks / "r.html", "--csv", masks / "s.csv")
    report = page(masks / "r.html")
    means = [f"{ibunet.evaluate(folder, data).mean.dice:.3f}" for folder in (near, far)]
    cells = [[cell.text for cell in row("td")][:2] for row in report.table.tbody("tr")]
    assert cells == [["near/masks", means[0]], ["far/masks", means[1] + "*"]]
    assert means[1] in printed.stdout
    assert [caption.text for caption in report.select(".cases figcaption")] == ["c5", "c4", "c3"]
    assert HOSTILE in report.text and not report.select("script, link, a, iframe")
    assert all(image["src"].startswith("data:image/") for image in report("img"))
    assert str(masks) not in report.decode()
    rows = list(csv.DictReader((masks / "s.csv").read_text().splitlines()))
    assert len(rows) == 2 * 6 * 2 and {row["label"] for row in rows} == {HOSTILE, "'=1+1"}


def test_evaluate_reports_on_bare_masks_too(masks):
    shutil.copytree(masks / "data/labelsTr", masks / "bare")
    save(masks / "far/masks/c0.nii.gz", np.zeros((16, 16, 16), np.uint8))
    run("evaluate", masks / "far/masks", masks / "bare", "--report", masks / "r.html")
    report = page(masks / "r.html")
    assert report.select(".cases figcaption")[0].text == "c0"
    assert "Holm" not in report.text


def test_the_picture_cuts_through_the_mistake(masks):
    mask = scene(0)[1]
    mask[:2, :2, :2] = 1  # far from the true structure, which these slices then miss
    save(masks / "one/c0.nii.gz", mask)
    comparison = ibunet.compare({"one": masks / "one"}, masks / "data", cases=["c0"])
    ((_, figure),) = draw_worst(comparison.trials)
    assert [len(axes.collections) for axes in figure.axes] == [1, 1, 1]


def test_refusals(masks):
    near, data, own = masks / "near/masks", masks / "data", masks / "notes.html"
    own.write_text("<!doctype html>\nmine")
    with pytest.raises(IbunetError, match="not replaced"):
        ibunet.evaluate(near, data, report=own)
    assert own.read_text().endswith("mine")
    with pytest.raises(IbunetError, match="given twice"):
        ibunet.compare([near, near], data)
    assert "only one prediction" in run("compare", near, data, status=1).stderr
    (masks / "far/masks/c2.nii.gz").unlink()
    with pytest.raises(IbunetError, match="no prediction: c2"):
        ibunet.compare([near, masks / "far/masks"], data)


def test_text_stays_text_in_markdown_and_latex():
    table = Table("T", "5%", ["a_b", "c"], [[r"[x]|\input{y}<b>", "1 ± 2*"]], 1)
    assert r"| \[x\]\|\\input{y}\<b\> | 1 ± 2\* |" in table.as_markdown()
    latex = table.as_latex()
    assert r"{[}x]\textbar{}\textbackslash{}input\{y\}\textless{}b" in latex
    assert r"1 $\pm$ 2{*} \\" in latex and r"5\%" in latex and latex.isascii()


@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no Chromium")
def test_a_browser_shows_every_picture(masks):
    ibunet.evaluate(masks / "far/masks", masks / "data", report=masks / "r.html")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    flags += [f"--user-data-dir={masks / 'profile'}", f"--print-to-pdf={masks / 'r.pdf'}"]
    subprocess.run(["chromium", *flags, (masks / "r.html").as_uri()], check=True, timeout=120)
    widths = re.findall(rb"/Subtype /Image\s+/Width (\d+)", (masks / "r.pdf").read_bytes())
    assert sum(int(width) > 500 for width in widths) >= 3  # a broken one would be an icon
