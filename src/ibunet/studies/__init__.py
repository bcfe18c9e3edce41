"""Grids of models, training sets, seeds and test conditions."""
