"""The benchmark behind `attentiongrid bench`.

A `Case` describes a row. Each of the `families` lists fixed cases, and draws random ones for the
`sweep`. A case prepares a `Trial` of our call, its peers and its reference. `compare` checks and
times them, and `report` prints the `Measurement`.
"""
