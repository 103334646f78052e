"""The files that hold weights."""
