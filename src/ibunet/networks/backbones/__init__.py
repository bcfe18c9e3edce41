"""The published networks. Each fills the frame of `base` with its own paper's parts."""
