"""Log formats, the store, and comparison with a reference."""
