"""What callers import from `flash_attn.layers`."""
