"""The formats of `--quantize`, and how a model's layers get into one."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

import jax_cluster

# The norms and the router are small, and rounding the router would send tokens to other experts.
MATRICES = ("qkv", "out", "gate", "up", "down")


@dataclasses.dataclass(frozen=True)
class Format:
    """The arguments of `jax_cluster.quantize`, for matrices `[..., outputs, inputs]`."""

    dtype: DTypeLike
    block: tuple[int | None, int | None]
    zero_points: bool = False
    scale_dtype: DTypeLike = jnp.float32

    def quantize(self, w: Array) -> jax_cluster.Quantized:
        """From `[..., inputs, outputs]`. The kernels widen the other orientation much faster."""
        return jax_cluster.quantize(
            w.mT, self.dtype, block=self.block, zero_points=self.zero_points, scale_dtype=self.scale_dtype
        )

    def stack(
        self, name: str, layers: Iterable[Array]
    ) -> Array | jax_cluster.Quantized | list[jax_cluster.Quantized]:
        """Stacks the weight `name` of every layer, quantised if it is one of `MATRICES`.

        The parts wait on the host, so given a lazy `layers` the device never holds a stack that is not quantised.
        Matrices of 4 bits stay in a list: XLA would copy each one out of a stack, in every step.
        """
        if name in MATRICES and jax.dtypes.itemsize_bits(self.dtype) < 8:
            return [jax.block_until_ready(self.quantize(w)) for w in layers]
        parts = [jax.device_get(self.quantize(w) if name in MATRICES else w) for w in layers]
        return jax.tree.map(lambda *arrays: jnp.asarray(np.stack(arrays)), *parts)


BY_NAME = {
    "int8": Format(jnp.int8, (1, None)),
    "float8": Format(jnp.float8_e4m3fn, (128, 128)),
    "int4": Format(jnp.int4, (1, 128)),
    "uint4": Format(jnp.uint4, (1, 128), zero_points=True),
    "mxfp4": Format(jnp.float4_e2m1fn, (1, 32), scale_dtype=jnp.float8_e8m0fnu),
}
