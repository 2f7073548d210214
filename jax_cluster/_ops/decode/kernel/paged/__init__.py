"""Attention's forward kernel on a paged cache: for packed batches, latent caches and the head sizes that XQA lacks."""
