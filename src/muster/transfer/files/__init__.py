"""Making a path on the nodes a copy of one on the controller."""
