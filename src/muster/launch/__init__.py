"""Building a Job, supervising it, and saying why it failed."""
