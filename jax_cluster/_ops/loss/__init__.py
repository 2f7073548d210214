"""The softmax cross-entropy of a product, a chunk of tokens at a time."""
