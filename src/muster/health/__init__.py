"""Probes, and the checks on their facts."""
