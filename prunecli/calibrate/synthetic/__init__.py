"""Calibration samples that are made from the model itself."""
