"""Scores of predicted masks against references."""
