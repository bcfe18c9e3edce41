"""nnU-Net's `plans.json` as a `Plan`. Whatever would predict otherwise here is refused by name."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from pydantic import BaseModel, ValidationError

from ibunet.datasets.modality import named_modality
from ibunet.errors import IbunetError, listed, naming
from ibunet.planning.plan import NnunetReading, Plan
from ibunet.storage import parse_json, problems
from ibunet.volumes.geometry import STANDARD_AXES

NAME = "plans.json"
_READERS = {  # and whether each takes the axes as they are stored
    "SimpleITKIO": True,
    "NibabelIO": True,
    "SimpleITKIOWithReorient": False,
    "NibabelIOWithReorient": False,
}
_NORMALIZATIONS = {
    "CTNormalization": "ct",
    "ZScoreNormalization": "zscore",
    "NoNormalization": "nonorm",
    "RescaleTo01Normalization": "rescale_to_0_1",
    "RGBTo01Normalization": "rgb_to_0_1",
}
_RESAMPLING = {"is_seg": False, "order_z": 0, "force_separate_z": None}
_PIPELINE = {
    "previous_stage": None,
    "preprocessor_name": "DefaultPreprocessor",
    "resampling_fn_data": "resample_data_or_seg_to_shape",
    "resampling_fn_data_kwargs": _RESAMPLING | {"order": 3},
    "resampling_fn_probabilities": "resample_data_or_seg_to_shape",
    "resampling_fn_probabilities_kwargs": _RESAMPLING | {"order": 1},
}
_UNET = "dynamic_network_architectures.architectures.unet.PlainConvUNet"
_LAYERS = {
    "conv_op": "Conv3d",
    "norm_op": "InstanceNorm3d",
    "norm_op_kwargs.affine": True,
    "norm_op_kwargs.eps": 1e-5,
    "nonlin": "LeakyReLU",
    "nonlin_kwargs.negative_slope": 0.01,
    "nonlin_first": False,
}


class _Plans(BaseModel):
    dataset_name: str = ""
    transpose_forward: tuple[int, int, int]
    image_reader_writer: str
    label_manager: str = "LabelManager"
    foreground_intensity_properties_per_channel: dict[int, dict[str, float]]
    configurations: dict[str, dict[str, Any]]


def read_plan(folder: Path, configuration: str, channel_names: Sequence[str]) -> tuple[Plan, str]:
    """The plan of one configuration, and the name of its dataset."""
    plans = parse_json(_Plans, folder / NAME)
    with naming(file=folder / NAME):
        try:
            return _plan(plans, _resolved(plans, configuration), channel_names), plans.dataset_name
        except ValidationError as error:
            found = f"ibunet cannot reproduce this plan ({problems(error)})."
        except KeyError as error:
            found = f"It lacks {error}."
        except (TypeError, ValueError, IndexError, AttributeError, RecursionError) as error:
            found = f"These are not plans as nnU-Net v2 writes them ({error})."
        raise IbunetError(found, "Check that it is the file that was saved with the model.")


def unreproducible(what: str) -> NoReturn:
    """Refuse a model."""
    fix = "Only nnU-Net v2's plain 3D U-Net with its default preprocessing can be imported."
    raise IbunetError(f"ibunet cannot reproduce {what}.", fix)


def _resolved(plans: _Plans, name: str) -> dict[str, Any]:
    own = plans.configurations[name]
    return (_resolved(plans, own["inherits_from"]) if "inherits_from" in own else {}) | own


def _require(found: dict[str, Any], expected: dict[str, Any]) -> None:
    for key, value in expected.items():
        if found.get(key, value) != value:
            unreproducible(f"its {key}, {found[key]}")


def _plan(plans: _Plans, setup: dict[str, Any], channel_names: Sequence[str]) -> Plan:
    if len(setup["patch_size"]) != 3:
        unreproducible("a 2d model")
    if setup.get("previous_stage"):
        unreproducible(f"a cascade, which follows {setup['previous_stage']}")
    _require(setup, _PIPELINE)
    _require(dict(plans), {"label_manager": "LabelManager"})
    if plans.image_reader_writer not in _READERS:
        unreproducible(f"its reader, {plans.image_reader_writer}")
    schemes = setup["normalization_schemes"]
    if unknown := [scheme for scheme in schemes if scheme not in _NORMALIZATIONS]:
        unreproducible(f"its normalisation, {listed(unknown)}")
    kinds = [_NORMALIZATIONS[scheme] for scheme in schemes]
    if len(kinds) != len(channel_names):
        raise ValueError(f"{len(kinds)} channels here, {len(channel_names)} in dataset.json")
    masked = {
        use for use, k in zip(setup["use_mask_for_norm"], kinds, strict=True) if k == "zscore"
    }
    if len(masked) > 1:
        unreproducible("a use_mask_for_norm that differs between z-scored channels")
    statistics = plans.foreground_intensity_properties_per_channel
    fields = {
        "axes": "".join(STANDARD_AXES[axis] for axis in plans.transpose_forward),
        "spacing_mm": setup["spacing"],
        "patch_size": setup["patch_size"],
        "batch_size": setup["batch_size"],
        **_stages(setup),
        "channels": [
            _channel(name, kind, statistics[index])
            for index, (name, kind) in enumerate(zip(channel_names, kinds, strict=True))
        ],
        "mask_normalization": any(masked),
        "batch_dice": setup["batch_dice"],
        "one_sided": (),
        "median_shape": [math.ceil(size) for size in setup["median_image_size_in_voxels"]],
        "nnunet": NnunetReading(as_stored=_READERS[plans.image_reader_writer]),
    }
    return Plan.model_validate(fields)


def _stages(setup: dict[str, Any]) -> dict[str, Any]:
    if "architecture" in setup:
        _require(setup["architecture"], {"network_class_name": _UNET})
        given = setup["architecture"]["arch_kwargs"]
        layers = {
            key: str(given[key]).rpartition(".")[2] for key in ("conv_op", "norm_op", "nonlin")
        }
        for group in ("norm_op_kwargs", "nonlin_kwargs"):
            layers |= {f"{group}.{key}": value for key, value in (given.get(group) or {}).items()}
        _require(given | layers, _LAYERS)
        kernels, strides = given["kernel_sizes"], given["strides"]
        widths, units = given["features_per_stage"], given["n_conv_per_stage"]
    else:  # before nnU-Net 2.3
        _require(setup, {"UNet_class_name": "PlainConvUNet"})
        given, units = setup, setup["n_conv_per_stage_encoder"]
        kernels, strides = setup["conv_kernel_sizes"], setup["pool_op_kernel_sizes"]
        first, most = setup["UNet_base_num_features"], setup["unet_max_num_features"]
        widths = [min(first * 2**stage, most) for stage in range(len(strides))]
    for counts in (units, given["n_conv_per_stage_decoder"]):
        if counts != 2 and set(counts if isinstance(counts, list) else [counts]) != {2}:
            unreproducible(f"an n_conv_per_stage of {counts}, where it has 2")

    def triples(sizes: Sequence[Any]) -> list[Any]:
        return [[size] * 3 if isinstance(size, int) else size for size in sizes]

    return {"kernels": triples(kernels), "strides": triples(strides), "widths": widths}


def _channel(name: str, kind: str, statistics: dict[str, float]) -> dict[str, Any]:
    low, high = statistics["percentile_00_5"], statistics["percentile_99_5"]
    return {
        "name": name,
        "modality": named_modality(name) or ("CT" if kind == "ct" else "MR"),
        "normalization": kind,
        "foreground": {"low": low, "high": high} | {k: statistics[k] for k in ("mean", "std")},
        "intensities": None,
    }
