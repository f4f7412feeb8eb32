"""Finds published weights and their configs, and converts them for Muster's models."""

from muster.models.pretrained.conversion import timm_weights
from muster.models.pretrained.hub import Source, describe_origin

__all__ = ["Source", "describe_origin", "timm_weights"]
