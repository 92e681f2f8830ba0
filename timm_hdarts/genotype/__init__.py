"""The genotype: its schema and the formats that it is loaded from."""
