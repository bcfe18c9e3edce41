"""From a dataset's fingerprint to its plan, by nnU-Net's rules."""
