"""The tuner: `search` is the method, for qjax's products and for users' kernels alike."""
