"""TensorBoard's event files, read and written with the standard library alone."""
