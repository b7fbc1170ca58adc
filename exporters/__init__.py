"""PyTorch in, programs out."""
