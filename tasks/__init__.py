"""The built-in tasks, with their data sources. Each module here is loaded as a plug-in is."""
