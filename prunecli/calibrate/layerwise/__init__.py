"""Closed-form fits of one layer at a time: least squares on its activations."""
