"""Experiments whose controller is on another host."""
