"""Checkpoints as tables of lazy tensors: formats in and out, without torch."""
