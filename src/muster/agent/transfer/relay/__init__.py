"""Passing a stream on from node to node."""
