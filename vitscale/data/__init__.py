"""Loads a sharded dataset as batches on the device."""
