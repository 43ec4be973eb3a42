"""Cluster and experiment files, templates and sweeps, resolved into a Manifest."""
