"""A model as an ONNX graph, with all that a program needs to feed it and to read its answer."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ibunet import __version__, devices
from ibunet.errors import IbunetError
from ibunet.extras import require_extra
from ibunet.inference.model import load
from ibunet.interop.onnx_metadata import describe
from ibunet.outputs import require_writable, write_output
from ibunet.storage import PathLike

_OPSET = 18
_MOST_BYTES = 2**31 - 2**24  # Protocol Buffers' limit, less room for the graph
_TOLERANCE = 2e-3  # of the largest logit


class _Ensemble(nn.Module):
    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    def forward(self, patches: Tensor) -> Tensor:
        first, *others = (network(patches) for network in self.networks)
        return sum(others, first) / len(self.networks) if others else first


def export(
    model: PathLike, out: PathLike, *, fold: int | None = None, overwrite: bool = False
) -> Path:
    """Write a model as one ONNX file, once ONNX Runtime gives PyTorch's logits with it.

    Args:
        model: A model folder.
        out: The `.onnx` file.
        fold: Only this one, counted from 1, instead of the mean of all folds' logits.
        overwrite: Whether an earlier, unedited export may be replaced.
    """
    out = Path(out)
    require_extra("onnx")
    if out.suffix.lower() != ".onnx" or out.is_dir():
        raise IbunetError("This is not an ONNX file.", "Give a name that ends in .onnx.", file=out)
    require_writable([out], overwrite=overwrite)
    loaded = load(model, device="cpu")
    count = len(loaded.networks)
    if fold is not None and not 1 <= fold <= count:
        raise IbunetError(f"The model has no fold {fold}.", f"Use 1 to {count}.", file=Path(model))
    ensemble = _Ensemble(loaded.networks if fold is None else [loaded.networks[fold - 1]]).eval()
    if sum(tensor.nbytes for tensor in ensemble.state_dict().values()) > _MOST_BYTES:
        found = f"Its {count} folds exceed the 2 GiB that an ONNX file can hold."
        raise IbunetError(found, "Export each with --fold.", file=Path(model))

    shape = len(loaded.plan.channels), *loaded.plan.patch_size
    patch = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
    with devices.working_on(loaded.device), torch.no_grad():
        expected = ensemble(patch.contiguous(memory_format=devices.memory_format(loaded.device)))
    graph = _graph(ensemble.to(memory_format=torch.contiguous_format), shape)  # type: ignore[call-overload]
    graph.producer_name, graph.producer_version = "ibunet", __version__
    graph.metadata_props.add(key="ibunet", value=describe(loaded.card).as_json())
    with write_output(out) as partial:
        partial.write_bytes(graph.SerializeToString())
        _require_equal(partial, patch, expected)
    return out


def _graph(network: nn.Module, shape: Sequence[int]) -> Any:
    with _silence():
        program = torch.onnx.export(
            network,
            (torch.zeros(2, *shape),),  # a batch of one would be fixed at that size
            input_names=["patches"],
            output_names=["logits"],
            dynamic_shapes=({0: torch.export.Dim("batch")},),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        program.optimize()
    for node in program.model.graph.all_nodes():  # they quote the paths of this installation
        node.metadata_props.clear()
    return program.model_proto


def _require_equal(path: Path, patch: Tensor, expected: Tensor) -> None:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"patches": patch.numpy()})
    error = (torch.from_numpy(logits) - expected).abs().max()
    if not error <= _TOLERANCE * expected.abs().max():
        raise IbunetError(
            f"ONNX Runtime's logits differ from PyTorch's by {error:.3g}, so nothing was written.",
            "Upgrade torch, onnxscript and onnxruntime.",
        )


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter talks of its own internals, on which users cannot act."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
