"""`attentiongrid bench --sweep`: the families' trials on random shapes, through every interface."""
