"""What a run reads: finding it, freezing it, and telling what has changed."""
