"""3D medical image segmentation from a handful of labelled scans, with IB-nnU-Net."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from ibunet import nn as nn
    from ibunet.comparisons.masks import compare as compare
    from ibunet.comparisons.masks import evaluate as evaluate
    from ibunet.conversion import convert as convert
    from ibunet.datasets.download import download as download
    from ibunet.datasets.survey import check as check
    from ibunet.errors import IbunetError as IbunetError
    from ibunet.errors import IbunetWarning as IbunetWarning
    from ibunet.explanations.run import explain as explain
    from ibunet.inference.batch import predict as predict
    from ibunet.inference.model import Model as Model
    from ibunet.inference.model import load as load
    from ibunet.interop.importing import import_nnunet as import_nnunet
    from ibunet.interop.onnx_file import export as export
    from ibunet.networks.build import build_network as build_network
    from ibunet.networks.kernel import center_surround_kernel as center_surround_kernel
    from ibunet.networks.settings import OnOff as OnOff
    from ibunet.planning.planner import plan as plan
    from ibunet.studies.estimate import plan_study as plan_study
    from ibunet.studies.run import study as study
    from ibunet.training.run import train as train
    from ibunet.volumes.single import read_volume as read_volume
    from ibunet.volumes.single import write_volume as write_volume
    from ibunet.volumes.volume import Segment as Segment
    from ibunet.volumes.volume import Volume as Volume

# Names load on first use, so that `--help` and scoring never wait for PyTorch.
_HOMES = {
    "IbunetError": "errors",
    "IbunetWarning": "errors",
    "Model": "inference.model",
    "OnOff": "networks.settings",
    "Segment": "volumes.volume",
    "Volume": "volumes.volume",
    "build_network": "networks.build",
    "center_surround_kernel": "networks.kernel",
    "check": "datasets.survey",
    "compare": "comparisons.masks",
    "convert": "conversion",
    "download": "datasets.download",
    "evaluate": "comparisons.masks",
    "explain": "explanations.run",
    "export": "interop.onnx_file",
    "import_nnunet": "interop.importing",
    "load": "inference.model",
    "plan": "planning.planner",
    "plan_study": "studies.estimate",
    "predict": "inference.batch",
    "read_volume": "volumes.single",
    "study": "studies.run",
    "train": "training.run",
    "write_volume": "volumes.single",
}
__all__ = [*_HOMES, "nn"]


def __getattr__(name: str) -> object:
    if name == "nn":
        return import_module("ibunet.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'ibunet' has no attribute {name!r}")
    return getattr(import_module(f"ibunet.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
