"""Calls Model Garden. Importing these modules loads it, and TensorFlow."""
