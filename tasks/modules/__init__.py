"""Tasks that are made of PyTorch modules."""
