"""`export --int8`, through ONNX Runtime's quantizer."""
