"""Which channels belong together, which to keep, and rewriting a model to match."""
