"""Device code: the main loop of the matmul kernel, with a softmax for its epilogue."""
