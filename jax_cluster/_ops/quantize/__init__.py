"""Quantised arrays, and the float8 operands of the training recipes."""
