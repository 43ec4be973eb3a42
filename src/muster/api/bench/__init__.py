"""`muster bench`: each built-in workload as an experiment."""
