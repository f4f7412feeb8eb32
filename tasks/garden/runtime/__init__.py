"""Calls Model Garden. Importing these modules loads it, and TensorFlow."""

import warnings

warnings.filterwarnings("ignore", "pkg_resources is deprecated")  # by tensorflow_hub's import
warnings.filterwarnings("ignore", "Input dict contained keys")  # BERT's model is given the labels.
