"""The kernels and their steps, for any format."""
