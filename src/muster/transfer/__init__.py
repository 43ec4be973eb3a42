"""Sending files and images to nodes."""
