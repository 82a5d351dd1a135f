"""Repairing a pruned model from unlabelled samples, a block at a time."""
