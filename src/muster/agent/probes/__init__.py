"""What the controller asks about this node."""
