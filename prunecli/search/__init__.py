"""Goals: a measured speed, or a budget of accuracy."""
