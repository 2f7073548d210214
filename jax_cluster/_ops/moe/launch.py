"""The layer's two passes as launches, so that a device orders only its own tokens."""

import dataclasses
from collections.abc import Callable

from jax_cluster._ops.matmul.operands import whole_blocks
from jax_cluster._ops.moe.backward import moe_backward
from jax_cluster._ops.moe.forward import moe_forward, preactivations
from jax_cluster._ops.moe.operands import WEIGHTS, BackwardOperands, Layer, Operands, Options, Results
from jax_cluster._runtime.launch import Launch
from jax_cluster._runtime.transforms.signature import AxesTable
from jax_cluster._runtime.types import PyTree


# The order of the rows depends on how tokens and experts are divided, and on an Auto mesh XLA may divide the two
# passes differently. So there the backward pass computes the pre-activations again. Where tracing did not show the
# mesh, they are promised already. Then launches of their own make them, which XLA drops unless they leave the program.
def _forward_on_auto_mesh(x: Operands, options: Options) -> Results | None:
    if not options.saves:
        return None
    return Results(FORWARD(x, dataclasses.replace(options, saves=False)).out, *preactivations(x, options))


def _backward_on_auto_mesh(x: BackwardOperands, options: Options) -> Layer | None:
    return None if x.gate is None else BACKWARD(x._replace(gate=None, up=None), options)


def _forward_on_shard(x: Operands, options: Options) -> Results:
    return FORWARD(x, dataclasses.replace(options, is_partial=True))


def _on_xla[X, Y](run: Callable[[X, Options], Y]) -> Callable[[X, Options], Y]:
    return lambda x, options: run(x, dataclasses.replace(options, on_kernel=False))


_TOKENS, _CHOICES, _SAVED = "batch group row model", "batch group row choice", "batch group row choice column"


def _layer_axes(x: PyTree, options: Options) -> AxesTable:
    into, out_of = (f"batch expert {axes}" for axes in ("model column", "column model"))
    if options.transpose_w:
        into, out_of = out_of, into
    biases = {
        "bias_gate": "batch expert column",
        "bias_up": "batch expert column",
        "bias_down": "batch expert model",
    }
    return {"x": _TOKENS, "weights": _CHOICES, "w_gate": into, "w_up": into, "w_down": out_of, **biases}


def _operand_axes(x: PyTree, options: Options) -> AxesTable:
    numbers = {"expert_numbers": "batch expert", "hidden_numbers": "batch column"}
    return {"layer": _layer_axes(x, options), "experts": _CHOICES, **numbers}


def _backward_axes(x: BackwardOperands, options: Options) -> AxesTable:
    return {"primal": _operand_axes(x, options), "gate": _SAVED, "up": _SAVED, "d_out": _TOKENS}


FORWARD: Launch[Operands, Options, Results] = Launch(
    kernel=moe_forward,
    definition=_on_xla(moe_forward),
    operand_axes=_operand_axes,
    result_axes={"out": _TOKENS, "gate": _SAVED, "up": _SAVED},
    anchors=WEIGHTS,
    units=lambda x, options: whole_blocks(x.layer, _layer_axes(x, options)),
    on_shard=_forward_on_shard,
    on_auto_mesh=_forward_on_auto_mesh,
)
BACKWARD: Launch[BackwardOperands, Options, Layer] = Launch(
    kernel=moe_backward,
    definition=_on_xla(moe_backward),
    operand_axes=_backward_axes,
    result_axes=_layer_axes,
    anchors=WEIGHTS,
    units=lambda x, options: whole_blocks(x.primal.layer, _layer_axes(x, options)),
    on_auto_mesh=_backward_on_auto_mesh,
)
