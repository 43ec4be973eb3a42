"""Nodes that are processes on this machine."""
