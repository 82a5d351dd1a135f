"""Removing channels in three steps: score them, allocate a budget, and apply the edits."""
