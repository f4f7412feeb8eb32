"""The targets, losses and decoding of each family of detectors."""
