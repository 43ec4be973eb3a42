"""Holding a result against a reference, for `muster compare` and `expect` alike."""
