"""The results folder: its files, their formats and its lock."""
