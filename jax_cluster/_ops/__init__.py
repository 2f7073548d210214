"""The operations. Their public names are in `jax_cluster`."""
