"""The Fleet: one channel to each node's agent, and fan-out over them."""
