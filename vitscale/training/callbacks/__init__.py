"""Callbacks: a file for each thing that watches training."""
