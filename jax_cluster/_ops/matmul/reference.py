"""The definition of the products in plain JAX. It is also the fallback."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cluster._ops.matmul.operands import FLOAT8_DTYPES, FLOAT32, Operands, Options, Results
from jax_cluster._ops.quantize.array import Factor, Quantized, real
from jax_cluster._runtime.promotion import standard_promotion
from jax_cluster._runtime.transforms.signature import per_example


def accumulator_dtype(dtype: np.dtype) -> np.dtype:
    """float32 for the narrower floats. Every other type sums in itself, as in `jnp.matmul`."""
    return jnp.dtype(jnp.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def dequantized(*factors: Factor) -> list[jax.Array]:
    """If any is `Quantized`, all in the dtype of the one that is neither that nor float8, or else in float32."""
    plain = [x for x in factors if not isinstance(x, Quantized)]
    if len(plain) == len(factors):
        return plain
    dtype = next((x.dtype for x in plain if x.dtype not in FLOAT8_DTYPES), FLOAT32)
    return [real(x, dtype) for x in factors]


def product(
    a: Factor,
    b: Factor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fast_accumulation: bool = False,
    rounded: bool = False,
) -> jax.Array:
    """`a @ b` in the accumulator's dtype, or `rounded` to the operands', whose gradients XLA computes faster."""
    a, b = dequantized(a, b)
    accumulator = accumulator_dtype(a.dtype)
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    matmul = functools.partial(jnp.matmul, out_sharding=_summed_sharding(a, b))
    if accumulator == a.dtype:
        return matmul(a, b)
    dtype = a.dtype if rounded else accumulator

    def widened(a: jax.Array, b: jax.Array) -> jax.Array:
        """On a CPU, XLA lacks some layouts of narrow products."""
        return matmul(a.astype(accumulator), b.astype(accumulator)).astype(dtype)

    def narrow(a: jax.Array, b: jax.Array) -> jax.Array:
        # For float8, XLA reads the precision as the choice of accumulation.
        precision = None if a.dtype not in FLOAT8_DTYPES else "default" if fast_accumulation else "highest"
        if a.dtype != b.dtype:
            a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)  # Exact, and `jnp.matmul` refuses the mix.
        return matmul(a, b, precision=precision, preferred_element_type=dtype)

    return lax.platform_dependent(a, b, cpu=widened, default=narrow)


def _summed_sharding(a: jax.Array, b: jax.Array) -> jax.NamedSharding | None:
    """Where an Explicit mesh divides K in both operands JAX wants to be told: the parts are summed everywhere."""
    of_a, of_b = jax.typeof(a).sharding, jax.typeof(b).sharding
    if of_a.spec[-1] is None or of_b.spec[-2] is None:
        return None
    whole_k = jax.P(*of_a.spec[:-1], None), jax.P(*of_b.spec[:-2], None, of_b.spec[-1])
    types = [
        jax.ShapeDtypeStruct(x.shape, jnp.float32, sharding=of_a.update(spec=spec))
        for x, spec in zip((a, b), whole_k, strict=True)
    ]
    return jax.eval_shape(jnp.matmul, *types).sharding


@standard_promotion()
def preactivation(
    sums: jax.Array,
    scale_a: jax.Array | None = None,
    scale_b: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> jax.Array:
    for scale in (scale_a, scale_b):
        if scale is not None:
            sums = sums * _as_term(scale, sums)
    return sums if bias is None else sums + _as_term(bias, sums)


def output(
    preactivations: list[jax.Array],
    activation: Callable[..., jax.Array] | None,
    residual: jax.Array | None,
    dtype: np.dtype | None,
) -> jax.Array:
    """A `dtype` of None keeps the one that the arithmetic arrives at."""
    out = activation(*preactivations) if activation else preactivations[0]
    with standard_promotion():
        out = out if residual is None else out + _as_term(residual, out)
    return out if dtype is None else out.astype(dtype)


def _as_term(x: jax.Array, sums: jax.Array) -> jax.Array:
    return x.astype(sums.dtype) if jnp.issubdtype(sums.dtype, jnp.inexact) else x


def definition(operands: Operands, options: Options) -> Results:
    """What one launch of the kernel computes."""
    x = _over_whole_batch(operands)
    flags = options.transpose_a, options.transpose_b, options.fast_accumulation
    branches = [product(x.a, x.b, *flags)]
    if x.b2 is not None and x.a2 is None:
        branches.append(product(x.a, x.b2, *flags))
    elif x.b2 is not None and x.a2 is not None:
        branches[0] += product(x.a2, x.b2, *flags)
    if options.sums_group:
        branches = [sums.sum(1, keepdims=True) for sums in branches]
    return epilogue(branches, operands, options)


def epilogue(branches: list[jax.Array], operands: Operands, options: Options) -> Results:
    """From each branch's float32 sums, [batch, group, M, N], to the results."""
    x = _over_whole_batch(operands)
    per_row = lambda vector: None if vector is None else vector[..., :, None]
    per_column = lambda vector: None if vector is None else vector[..., None, :]
    scales = x.scale_b, x.scale_b if x.scale_b2 is None else x.scale_b2
    arguments = [
        preactivation(sums, per_row(x.scale_a), per_column(scale), per_column(bias))
        for sums, scale, bias in zip(branches, scales, (x.bias, x.bias2), strict=False)
    ]
    activation = options.activation.function if options.activation else None
    if x.gate is not None and x.up is not None and activation:
        wide = jnp.broadcast_arrays(*(y.astype(FLOAT32) for y in (x.gate, x.up, *arguments)))
        out, *kept = (d.astype(options.out_dtype) for d in jax.vjp(activation, *wide[:2])[1](wide[2]))
    else:
        out, dtype = output(arguments, activation, x.residual, options.out_dtype), options.preactivation_dtype
        kept = [] if dtype is None else [z.astype(dtype) for z in arguments]
    batch, group = operands.batch_shape
    leading = batch, 1 if options.sums_group else group
    return Results(*(jnp.broadcast_to(y, (*leading, *y.shape[2:])) for y in (out, *kept)))


def _over_whole_batch(operands: Operands) -> Operands:
    """Under `vmap` an operand's batch may be any divisor of the whole, which does not broadcast by itself."""
    batch = operands.batch_shape[0]
    return jax.tree.map(lambda x: per_example(x, batch, keep_shared=True), operands)
