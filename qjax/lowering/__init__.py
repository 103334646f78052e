"""The backends: each runs the shared decode and steps on some devices, for any format."""
