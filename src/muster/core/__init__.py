"""The plain data that the layers share."""
