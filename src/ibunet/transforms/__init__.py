"""Preprocessing, resampling and augmentation, as PyTorch on any device."""
