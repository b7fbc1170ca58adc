"""All that a device runs. It needs NumPy and ONNX Runtime, and never torch."""
