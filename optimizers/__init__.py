"""The built-in optimizers and schedules. Each module here is loaded as a plug-in is."""
