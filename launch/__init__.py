"""What starts processes: the launch scripts, local ranks and SLURM jobs."""
