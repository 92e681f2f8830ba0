"""The IR, its tracer, and the analyses and layouts that both targets share."""
