"""Ranks, their devices, and the signals that stop them."""
