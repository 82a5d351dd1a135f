"""Which tensors qualify, their masks, and applying them. Needs NumPy only."""
