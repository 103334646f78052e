"""Safetensors checkpoints: files, folders, and a reader for each way of quantizing them."""
