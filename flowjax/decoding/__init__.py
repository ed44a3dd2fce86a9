"""Generation: sampling, the on-device loop, and a scheduler that keeps the batch full."""
