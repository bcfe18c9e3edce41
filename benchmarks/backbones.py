"""Measure what a step of each backbone costs, with and without the block.

    python benchmarks/backbones.py DATASET --cases train.txt

The two networks of a backbone take their steps in turn, on the same patches, and the block's share
of the time is the median over those pairs.
"""

import argparse
import itertools
import statistics
import time
from pathlib import Path

import torch
from machine import describe
from ours import feed, settings_for
from torch.profiler import ProfilerActivity, profile

import ibunet
from ibunet.devices import pick_device, working_on
from ibunet.networks.build import BACKBONES
from ibunet.planning.plan import Plan
from ibunet.training.step import Step


def seconds(step, number):
    began = time.perf_counter()
    step(number, 1e-4).cpu()
    return time.perf_counter() - began


def peak_bytes(step):
    """The most that tensors take during a step, with the weights and the optimiser's state."""
    step.network.zero_grad()
    held = sum(tensor.nbytes for tensor in step.state().values())
    if step.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step(0, 0)
        return held + torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(0, 0)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return held + max(itertools.accumulate(changes))


def costs(options, survey, plan, backbone, device):
    """The parameters, seconds and bytes of the network without the block, and of that with it."""
    steps = []
    for ib in (False, True):
        settings = settings_for(survey, plan, backbone=backbone, ib=ib)
        steps.append(Step(settings, feed(survey, settings, device), device, seed=0))
    for step in steps:
        seconds(step, 0)
    peaks = [peak_bytes(step) for step in steps]
    for step in steps:
        step.accelerate(compiled=False)
    times = [[], []]
    for number in range(options.pairs):
        for index in (number % 2, 1 - number % 2):  # each goes first as often
            times[index].append(seconds(steps[index], number))
    return [sum(p.numel() for p in step.network.parameters()) for step in steps], times, peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--cases", type=Path, help="the cases to plan for")
    parser.add_argument("--plan", type=Path, help="an edited plan")
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=list(BACKBONES))
    parser.add_argument("--pairs", type=int, default=16, help="timed pairs of steps")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    device, survey = pick_device(options.device), ibunet.check(options.dataset, cases=options.cases)
    plan = (
        Plan.read(options.plan)
        if options.plan
        else ibunet.plan(options.dataset, cases=options.cases)
    )
    print(f"{describe(device)}; {plan.batch_size} × {'×'.join(map(str, plan.patch_size))}")
    print("| Backbone | Block | Parameters | Step | Peak memory |\n" + "| --- " * 5 + "|")
    with working_on(device):
        for backbone in options.backbones:
            counts, times, peaks = costs(options, survey, plan, backbone, device)
            slower = statistics.median(b / a for a, b in zip(*times, strict=True)) - 1
            shares = ("", ""), (f" ({slower:+.1%})", f" ({peaks[1] / peaks[0] - 1:+.1%})")
            for ib, (of_time, of_memory) in enumerate(shares):
                print(
                    f"| `{backbone}` | {('no', 'yes')[ib]} | {counts[ib]:,} "
                    f"| {statistics.median(times[ib]):.3g} s{of_time} "
                    f"| {peaks[ib] / 2**20:,.0f} MiB{of_memory} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
