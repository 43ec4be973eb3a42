"""`muster setup`: steps that read the state, change what differs, and read it back."""
