"""The primary config, presets and recipes."""
