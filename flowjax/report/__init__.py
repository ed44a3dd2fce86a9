"""One self-contained HTML page for a set of results. It needs no model and no JAX."""
