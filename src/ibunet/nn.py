"""The centre-surround layer and the on/off block, for any 3D network."""

from ibunet.networks.on_off import CenterSurround
from ibunet.networks.stage import OnOffBlock

__all__ = ["CenterSurround", "OnOffBlock"]
