"""From a command line to a validated config, through Hydra and without TensorFlow."""
