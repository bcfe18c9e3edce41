"""nnU-Net's checkpoints, read without running anything, and their tensors in our network."""

import re
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError
from torch import Tensor

from ibunet.errors import IbunetError, dims, first_line, listed
from ibunet.interop.nnunet_plans import unreproducible
from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.storage import problems

# Second names of the same tensors, and biases that the norm after them removes.
_SPARE = re.compile(r"decoder\.encoder\..*|.*\.all_modules\..*|.*\.conv\.bias")
_BLOCK = "encoder.stages.1.response.kernel"
# The variants that come with nnU-Net or with us, and change only how the network is trained.
_KNOWN_TRAINER = re.compile(
    r"nnUNet_?Trainer(_?(IB|\d+ep(ochs?)?|NoMirroring|onlyMirror01|NoDA|DA5|DA|Seg|[Oo]rd0|BS8"
    r"|noDummy2DDA|warmup|CosAnneal|Vanilla|Ada[mn]|\den\d|Dice|CE|Top[Kk]10|Loss|LS01|noSmooth"
    r"|NoDeepSupervision|probabilisticOversampling(_\d+)?|Benchmark|noDataLoading))*"
)


class _Unread:
    """Stands in for NumPy's objects, which hold only the log of the training."""

    def __init__(self, *_: object) -> None: ...
    def __setstate__(self, _: object) -> None: ...


class Checkpoint(BaseModel):
    """What nnU-Net predicts with."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    network_weights: dict[str, Tensor]
    trainer_name: str
    configuration: str = Field(validation_alias=AliasPath("init_args", "configuration"))
    inference_allowed_mirroring_axes: tuple[Annotated[int, Field(ge=0, le=2)], ...] | None = None

    @property
    def has_block(self) -> bool:
        """Whether our trainer wrote it."""
        return any(name.endswith(_BLOCK) for name in self.network_weights)

    def require_like(self, first: "Checkpoint", any_trainer: bool) -> None:
        """Refuse an unknown trainer, and a fold that was trained otherwise than the `first`."""
        if not (any_trainer or _KNOWN_TRAINER.fullmatch(self.trainer_name)):
            raise IbunetError(
                f"Its trainer, {self.trainer_name}, is custom code, which may change the network "
                "in ways that the weights do not show.",
                "If it builds the plans' own network, add --any-trainer.",
            )
        if differing := [k for k, v in self if k != "network_weights" and v != getattr(first, k)]:
            found = f"Its {listed(differing)} is not that of the first fold."
            raise IbunetError(found, "Give one fold's folder.")


def read_checkpoint(path: Path) -> Checkpoint:
    """Refused if it would have Python call anything but what builds tensors and plain values."""
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if foreign := sorted(name for name in named if not name.startswith("numpy.")):
            found = f"Opening it would run {listed(foreign)}, which nnU-Net does not put there."
            raise IbunetError(found, "Nothing was run. Do not trust this file.", file=path)
        stand_ins: list[Any] = [(_Unread, name) for name in named]
        with torch.serialization.safe_globals(stand_ins):
            return Checkpoint.model_validate(torch.load(path, "cpu", weights_only=True, mmap=True))
    except IbunetError:
        raise
    except Exception as error:  # whatever unpickling a damaged file raises
        why = problems(error) if isinstance(error, ValidationError) else first_line(error)
        found = f"This is damaged, or not a checkpoint of nnU-Net v2 ({why[:200]})."
        raise IbunetError(found, "Copy it again.", file=path) from error


def renamed(checkpoint: Checkpoint, network: EncoderDecoder) -> dict[str, Tensor]:
    """Its tensors as the `state_dict` of `network`, in which each must have a place."""
    theirs = {
        re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor
        for name, tensor in checkpoint.network_weights.items()
    }
    state = {}
    for name, own in network.state_dict().items():
        source = _their_name(name, network)
        if source not in theirs and name.startswith("up.") and name.endswith(".bias"):
            theirs[source] = torch.zeros(own.shape)  # as under `conv_bias: false`
        if source not in theirs or theirs[source].shape != own.shape:
            unreproducible(f"its network, which has no {source} of {dims(own.shape)} as planned")
        state[name] = theirs.pop(source).to(torch.float32, copy=True)
        if not state[name].isfinite().all():
            raise IbunetError(f"{source} is not finite.", "Its training has diverged.")
    # The coarsest head gets no loss and gives no mask.
    if others := [n for n in theirs if not _SPARE.fullmatch(n) and "seg_layers.0." not in n]:
        unreproducible(f"its network, which also has {listed(others, 3)}")
    return state


def _their_name(name: str, network: EncoderDecoder) -> str:
    """nnU-Net counts its decoder's levels from the coarsest."""
    part, number, rest = name.split(".", 2)
    level, back = int(number), len(network.decoder) - 1 - int(number)
    unit = rest.replace("first.", "convs.0.").replace("second.", "convs.1.")
    if part == "encoder":
        block = network.layout.block(level, decoder=False)
        return f"encoder.stages.{level}." + (rest if block else f"0.{unit}")
    folder = {"decoder": "stages", "up": "transpconvs", "heads": "seg_layers"}[part]
    return f"decoder.{folder}.{back}.{unit}"
