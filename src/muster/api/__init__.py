"""All that the commands do, for programs. `muster` has the public names."""
