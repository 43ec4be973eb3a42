"""Working on hosts: exec, setup, Compose, drivers and ports."""
