"""The operations on weights, and the primitive that all products go through."""
