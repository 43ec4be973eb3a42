"""The same container image on every node."""
