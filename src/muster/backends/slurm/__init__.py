"""Batch scripts, and asking Slurm about jobs."""
