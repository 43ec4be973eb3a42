"""Parameters, memory, FLOPs and parallel layouts of transformer models, by arithmetic alone."""
