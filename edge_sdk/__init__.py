"""Train a PyTorch model across phones whose data never leaves them."""
