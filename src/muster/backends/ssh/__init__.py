"""Hosts that are reached with the system's OpenSSH."""
