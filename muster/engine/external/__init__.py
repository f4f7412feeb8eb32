"""Runs an `ExternalTask`: its model, pipelines and steps, under Muster's loop and updates."""
