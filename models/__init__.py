"""The built-in models and backbones. Each module here is loaded as a plug-in is."""
