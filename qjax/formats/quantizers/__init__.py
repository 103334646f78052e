"""The quantizers: one way of choosing scales and codes for each family of formats."""
