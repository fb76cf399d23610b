"""Whole transformers, into which any mechanism fits."""
