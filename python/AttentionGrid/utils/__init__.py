"""Saving and loading whole models, and batches of sequences that differ in length."""

from .ragged import Packed, pack_documents, pad, pad_batch, unpad
from .saving import load_model, save_model

__all__ = ["Packed", "load_model", "pack_documents", "pad", "pad_batch", "save_model", "unpad"]
