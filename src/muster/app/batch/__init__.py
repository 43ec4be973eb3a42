"""Experiments that a scheduler runs: submitting their jobs, and following them."""
