"""The vendors' tools: what to run, and pure parsers of what they print."""
