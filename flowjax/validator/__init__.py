"""The networks that score events, and their training."""
