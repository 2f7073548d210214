"""Barriers, copies, clusters and pipelines for Pallas Mosaic GPU kernels."""
