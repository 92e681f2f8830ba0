"""The CPU target: compiles a graph to a table of Numba kernel calls, and interprets the table."""
