"""Confidence intervals and tests, on plain numbers."""
