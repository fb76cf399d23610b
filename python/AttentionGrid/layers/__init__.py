"""Attention mechanisms as PyTorch modules, one to a file."""
