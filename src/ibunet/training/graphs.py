"""CUDA graphs, which replay thousands of kernels at one call from the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ibunet.transforms.draws import Draws

_WARM_UPS = 2


class Graph:
    """A captured function of tensors. Its results are valid until the next call.

    The function runs a few times first. It must not read a value on the host, and may draw
    random numbers only from `sources`.
    """

    def __init__(
        self,
        function: Callable[..., Sequence[Tensor]],
        examples: Sequence[Tensor] = (),
        sources: Sequence[Draws] = (),
    ) -> None:
        self.inputs, self.graph = [example.clone() for example in examples], torch.cuda.CUDAGraph()
        # Its own, as cuBLAS keeps a workspace per stream, which two graphs must not share.
        self.stream = torch.cuda.Stream()
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):  # libraries tune and allocate on their first calls
            for _ in range(_WARM_UPS):
                function(*self.inputs)
        self.stream.synchronize()
        for draws in sources:
            self.graph.register_generator_state(draws.generator)
        try:
            # Thread-local, because a streamed feed pins memory in other threads meanwhile.
            with torch.cuda.graph(self.graph, None, self.stream, "thread_local"):
                self.results = function(*self.inputs)
        except RuntimeError:
            for draws in sources:  # a failed capture leaves its generators unusable
                draws.generator = torch.Generator(draws.device)
            raise

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph.replay()
        return self.results
