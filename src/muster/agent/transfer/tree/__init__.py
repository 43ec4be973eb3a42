"""Making a folder a copy of the controller's."""
