"""Losses, evaluation, holding masks, the BN-scale penalty, and the training loop."""
