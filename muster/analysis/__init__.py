"""Explains a model's errors from its stored predictions, for `muster analyze`."""
