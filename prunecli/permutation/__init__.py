"""Reordering channels so that N:M masks keep more."""
