"""Workloads that travel with a job, and need only PyTorch on the node. Keep this file empty of
imports: the controller opens the package to pack it, and has no torch."""
