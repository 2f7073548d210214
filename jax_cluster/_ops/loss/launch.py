"""The launches on one chunk of tokens. They run on one example and one device, so their axes have no meaning."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_cluster._ops.loss import logits
from jax_cluster._ops.matmul import operands as dense
from jax_cluster._ops.matmul import reference as dense_reference
from jax_cluster._ops.matmul.config import MatmulConfig
from jax_cluster._runtime.launch import Launch
from jax_cluster._runtime.tuning.tunable import Tunable


# The kernels are imported on first use, so that `import jax_cluster` outlives a change in Pallas.
def logits_kernel(x: logits.Operands, options: logits.Options) -> logits.Results:
    from jax_cluster._ops.loss.kernel import call

    return call.run(x, options)


def _logits_candidates(x: logits.Operands, options: logits.Options) -> list[MatmulConfig]:
    from jax_cluster._ops.loss.kernel import call

    return call.candidates(x, options)[1:]


LOGITS: Launch[logits.Operands, logits.Options, logits.Results] = Launch(
    kernel=logits_kernel,
    definition=logits.definition,
    operand_axes={
        "x": "token model",
        "w": "first second",
        "bias": "word",
        "labels": "token",
        "span": "bound",
        "shift": "token",
        "kept_before": "word token",
    },
    result_axes={"statistics": dict.fromkeys(logits.Statistics._fields, "token"), "kept": "word token"},
    tunable=Tunable(
        "linear_cross_entropy",
        MatmulConfig,
        _logits_candidates,
        logits.tuning_keys,
        has_work=lambda x: bool(x.span[0] < x.span[1]),
    ),
)


class Addition(NamedTuple):
    product: dense.Operands
    total: jax.Array  # float32, with the product's shape.
    adds: jax.Array  # int32 [1]. If 0, the total may hold anything, and is replaced.


def addition_kernel(x: Addition, options: dense.Options) -> dense.Results:
    from jax_cluster._ops.matmul.kernel import call

    return dense.Results(call.add_to(x.total, x.adds, x.product, options))


def _addition_candidates(x: Addition, options: dense.Options) -> list[MatmulConfig]:
    from jax_cluster._ops.matmul.kernel import call

    return call.addition_candidates(x.product, options)[1 : call.TUNED_CONFIGS]


def _addition(x: Addition, options: dense.Options) -> dense.Results:
    return dense.Results(
        jnp.where(x.adds[0], x.total, 0) + dense_reference.definition(x.product, options).out
    )


_MATRIX = "one one first second"
ADDITION: Launch[Addition, dense.Options, dense.Results] = Launch(
    kernel=addition_kernel,
    definition=_addition,
    operand_axes={
        "product": {"a": _MATRIX, "b": _MATRIX, "scale_a": "one one one"},
        "total": _MATRIX,
        "adds": "one",
    },
    result_axes={"out": _MATRIX},
    tunable=Tunable(
        "add_product",
        MatmulConfig,
        _addition_candidates,
        lambda x, options: dense.tuning_keys(x.product, options),
    ),
)
