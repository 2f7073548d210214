"""Attention to a paged cache."""
