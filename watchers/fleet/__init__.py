"""A fleet as a value: its entries, snapshots, and the questions asked of one. Nothing here does I/O."""
