"""Running the model's own `forward` so that calibration sees every layer's input."""
