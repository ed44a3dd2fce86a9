"""Repair on the device: the clamp, forks to competitor tokens, and scoring inside the loop."""
