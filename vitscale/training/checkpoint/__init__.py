"""Saving and loading checkpoints, on any number of ranks."""
