"""Labels answers by their gold answers, or by a judge model. Nothing here imports JAX."""
