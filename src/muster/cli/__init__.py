"""A module for each command: arguments in, tables out."""
