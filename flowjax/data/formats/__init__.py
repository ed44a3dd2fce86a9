"""Streams plain records from each file format. What their columns mean is not known here."""
