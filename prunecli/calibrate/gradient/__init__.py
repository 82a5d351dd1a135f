"""Gradient steps on the weights that survived, towards the dense model's outputs."""
