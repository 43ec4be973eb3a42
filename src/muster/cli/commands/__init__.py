"""Each module defines one `command`, and imports the rest of Muster only when that runs."""
