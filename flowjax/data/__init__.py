"""Rows, files, prompts and batches. Nothing here imports JAX."""
