"""The agent's own processes, and its messages."""
