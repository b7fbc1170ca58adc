"""A model, its loss and its optimizer, as PyTorch holds them."""
