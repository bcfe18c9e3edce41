"""For nnU-Net's commands, which import all their trainers to find one.

Its Primus networks need torchvision, whose wheel does not load beside a CPU build of PyTorch.
"""

import sys
from unittest import mock

sys.modules["dynamic_network_architectures.architectures.primus"] = mock.MagicMock()
