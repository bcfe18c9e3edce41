"""Scores of several models side by side: statistics, tables, figures and the report."""
