"""One stream to many nodes, which pass it on to each other as it arrives."""
