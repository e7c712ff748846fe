"""Pretraining: its command, and a file for each objective."""
