"""Compile the kernels of a training step for a card that is not there, and name them.

python tests/compile_kernels.py 90
"""

import sys
from types import SimpleNamespace

import torch
import triton
from helpers import LAST, make_network
from triton.backends.compiler import GPUTarget

from ibunet.datasets.labels import LabelScheme
from ibunet.kernels import launching, support
from ibunet.training.loss import Loss
from ibunet.transforms.spatial import Scans, sample


def build(kernel, grid, *arguments, **options):
    assert kernel.warmup(*arguments, grid=grid, **options).asm["cubin"]
    print(f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}")


def main():
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )
    launching.launch, support.has_triton = build, lambda _: True
    from ibunet.kernels import narrow

    narrow.best_pace = lambda *_: narrow.PACES[0]
    narrow.best_gradient_pace = lambda *_: narrow.GRADIENT_PACES[0]
    torch.backends.cudnn.benchmark = True

    scans = Scans(torch.zeros(1, 9), torch.zeros(9).short(), *torch.zeros(3, 2, 3).long())
    images, codes = sample(scans, torch.zeros(2, 3, 4, 4, 4))
    stages = {"widths": (32, 32), "kernels": ((3, 3, 3),) * 2, "strides": ((1, 1, 1), (2, 2, 2))}
    with torch.autocast("cpu", torch.bfloat16):
        logits = make_network(**stages).to(memory_format=LAST)(images)
    Loss(LabelScheme.of_values([1, 2]), False)(logits, codes)[0].backward()


if __name__ == "__main__":
    main()
