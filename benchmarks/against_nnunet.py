"""Time every stage beside `nnunetv2` and MONAI, on the same work in the same run.

    python benchmarks/against_nnunet.py Task04_Hippocampus --masks MASK...

The sides take turns, each in a fresh process. Both plan for themselves, and the script stops
unless their plans agree. Rows that are too slow for a CPU run only on a card.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import inputs
from inputs import CT, CUBE, SMALL, THICK
from turns import Turn, take

STAGES = "step", "folds", "predict", "prepare", "scores"
_WARM_UP = CUBE._replace(shape=(64, 64, 64))
_CT_SCANS = [CT._replace(spacing_mm=(mm, mm, 1.5 * mm)) for mm in (0.7, 0.76, 0.82, 0.88)]
DATASETS = {
    "small": lambda root, _: inputs.synthetic(root, [SMALL] * 8),
    "cube": lambda root, _: inputs.synthetic(root, [CUBE] * 3, [_WARM_UP, CT]),
    "labels": lambda root, _: inputs.synthetic(
        root, [CUBE._replace(labels=99)] * 2, [_WARM_UP, CT]
    ),
    "thick": lambda root, _: inputs.synthetic(root, [THICK] * 4),
    "ct": lambda root, _: inputs.synthetic(root, _CT_SCANS),
    "few": lambda root, dataset: inputs.real(root, dataset, cases=10, scans=5),
    "all": inputs.real,
}


def rows(options):
    """The work, its dataset, its stage, the options of both sides, and variants of ours."""
    on_card = options.device == "cuda"
    variants = {", on two cores": {"cores": 2}} if on_card else {}
    if on_card:
        yield "Step of {plan}", "cube", "step", {}, variants
        yield "Step of {plan}, two channels", "thick", "step", {}, variants
    yield "Step of {plan}", "small", "step", {"batch_size": 9}, variants
    if on_card:
        steps = options.fold_steps
        yield (
            f"Five folds of 10 cases, {steps} steps of {{plan}}",
            "few",
            "folds",
            {"steps": steps},
            {},
        )
        yield "Predict a 512×512×150 CT, 3 classes", "cube", "predict", {}, {}
        yield "Predict a 512×512×150 CT, 100 classes", "labels", "predict", {}, {}
    else:
        yield "Step of {plan}", "few", "step", {}, {}
        yield "Predict a scan of the dataset", "few", "predict", {}, {}
    yield "Plan and preprocess the dataset", "all", "prepare", {}, {}
    yield "Plan and preprocess four 512×512×150 CTs", "ct", "prepare", {}, {}
    for path in options.masks:
        yield f"Four scores of `{path.name}`", None, "scores", {"path": path}, {}


def set_up(name, root, stages, options):
    """Write a dataset, and do for each side what its stages build on."""
    if not root.exists():
        DATASETS[name](root, options.dataset)
    if "prepare" not in stages and not (root / "preprocessed").exists():
        take("theirs", "prepare", Turn(root, options.device))
    if "predict" in stages and not (root / "model").exists():
        take("ours", "model", Turn(root, options.device))


def median(turns):
    return statistics.median(seconds for turn in turns for seconds in turn.seconds)


def duration(seconds):
    return f"{1000 * seconds:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def report(work, theirs, ours):
    if theirs[0].plan and theirs[0].plan != ours[0].plan:
        raise SystemExit(
            f"The plans differ, so the work would too:\n{theirs[0].plan}\n{ours[0].plan}"
        )
    more = "> " * any(turn.unfinished for turn in theirs)

    def both(value, form):
        return " / ".join(form.format(max(map(value, turns))) for turns in (theirs, ours))

    cells = [
        work.format(plan=ours[0].batch),
        more + duration(median(theirs)),
        duration(median(ours)),
        f"{more}{median(theirs) / median(ours):.2f}×",
        both(lambda turn: turn.start_up, "{:.0f}"),
        both(lambda turn: turn.host_bytes / 2**30, "{:.1f}"),
        both(lambda turn: turn.card_bytes / 2**30, "{:.1f}") if ours[0].card_bytes else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    from machine import describe

    from ibunet.devices import pick_device

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dataset", type=Path, help="small scans, such as the hippocampus")
    parser.add_argument("--masks", type=Path, nargs="+", default=[], help="to score")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--fold-steps", type=int, default=1000)
    parser.add_argument("--limit", type=int, default=0, help="seconds to wait for nnU-Net's work")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the data for reuse")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    options = parser.parse_args()
    device = pick_device(options.device)
    options.device = device.type
    chosen = [row for row in rows(options) if row[2] in options.stages]

    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or scratch
        with ThreadPoolExecutor() as pool:
            names = {name: {r[2] for r in chosen if r[1] == name} for _, name, *_ in chosen if name}
            list(pool.map(lambda n: set_up(n, Path(folder, n), names[n], options), names))
        print(describe(device, "nnunetv2", "monai"))
        print("| Work | Theirs | ibunet | Ratio | Start-up, s | Host, GiB | Card, GiB |")
        print("| --- " * 7 + "|", flush=True)
        for work, name, stage, shared, variants in chosen:
            root, theirs, ours = Path(folder, name or ""), [], {key: [] for key in ("", *variants)}
            for _ in range(options.turns):
                theirs.append(
                    take("theirs", stage, Turn(root, device.type, options.limit), **shared)
                )
                for key, turns in ours.items():
                    own = variants.get(key, {})
                    turns.append(take("ours", stage, Turn(root, device.type), **shared, **own))
            for key, turns in ours.items():
                report(work + key, theirs, turns)


if __name__ == "__main__":
    main()
