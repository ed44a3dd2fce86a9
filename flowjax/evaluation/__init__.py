"""Held-out figures, always beside simple baselines."""
