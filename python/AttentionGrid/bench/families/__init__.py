"""One module for each family of rows.

A module here is found by its place alone. It defines `cases(device, rng)`, which yields the
family's cases for "cpu" or "cuda" and draws any random shapes from `rng`, or a list `SWEPT` of the
mechanisms that it gives to the sweep, or both.
"""
