"""This node's side of a copy."""
