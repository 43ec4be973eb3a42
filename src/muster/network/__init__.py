"""Interface and adapter choice."""
