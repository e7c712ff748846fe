"""Writes and submits SLURM jobs."""
