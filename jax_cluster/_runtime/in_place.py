"""What a kernel that updates an array in place needs from XLA."""

from jax import lax


def unsliced[Tree](arrays: Tree) -> Tree:
    """For such a kernel's operands and results. Their values are unchanged.

    In a loop that takes an operand from one stack and puts the result on another, XLA would hand the kernel a slice of
    each (its dynamic-slice fusion, in jax 0.11.2 and 0.12.1), though it was told that they are one buffer.
    """
    return lax.optimization_barrier(arrays)
