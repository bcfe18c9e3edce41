"""The backbones and their on/off centre-surround block."""
