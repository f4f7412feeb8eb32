"""Trains and evaluates whatever a validated config names. `run.train` is the way in."""
