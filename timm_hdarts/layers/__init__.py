"""The operations on the edges of a cell."""
