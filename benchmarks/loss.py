"""Times `linear_cross_entropy` beside its peers: `python -m benchmarks.loss [table ...]`."""

import dataclasses
import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any, Literal

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Several processes share the GPU.

import jax
import jax.numpy as jnp
import numpy as np

import jax_cluster
from benchmarks import results, timer

Loss = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Row:
    vocabulary: int
    width: int
    work: Literal["mean", "none", "alone"]  # A reduction, with both gradients, or the mean with none.
    tokens: int = 16384
    is_embedding: bool = False
    dtype: str = "bfloat16"
    with_peers: bool = False  # Besides XLA.

    def __str__(self) -> str:
        words = [
            f"{self.tokens} × {self.vocabulary} × {self.width}",
            *["as an embedding"] * self.is_embedding,
        ]
        words += [self.dtype] * (self.dtype != "bfloat16")
        return ", ".join(
            [*words, {"mean": "a mean", "none": "each token's", "alone": "no gradient"}[self.work]]
        )


TABLES = {
    "gradients": (
        "The loss, with both gradients",
        [
            Row(128256, 4096, "mean", with_peers=True),
            Row(151936, 1024, "mean", with_peers=True),
            Row(50257, 768, "mean"),
            Row(50257, 768, "mean", is_embedding=True),
            # A process of a large row keeps up to 20 GB, so no wave of four has more than two.
            Row(151936, 1024, "mean", dtype="float16"),
        ],
    ),
    "tokens": ("Each token's loss, with both gradients", [Row(151936, 1024, "none")]),
    "alone": ("The loss alone", [Row(128256, 4096, "alone"), Row(151936, 1024, "alone")]),
}


def on_xla(x: jax.Array, w: jax.Array, labels: jax.Array, reduction: str, transpose_w: bool) -> jax.Array:
    logits = (x @ (w.T if transpose_w else w)).astype(jnp.float32)
    is_label = labels[:, None] == jnp.arange(logits.shape[1])  # A gather's gradient would not fuse.
    losses = jax.nn.logsumexp(logits, axis=-1) - logits.sum(-1, where=is_label)
    return losses if reduction == "none" else losses.mean()


def on_tokamax(x: jax.Array, w: jax.Array, labels: jax.Array, reduction: str, transpose_w: bool) -> jax.Array:
    import tokamax
    from absl import flags

    flags.FLAGS(["benchmark"])
    return tokamax.linear_softmax_cross_entropy_loss(
        x, labels, w, reduction=reduction, implementation="chunked_xla"
    )


def liger(x: jax.Array, w: jax.Array, labels: jax.Array) -> timer.Contender:
    """On the same values, with the weight in PyTorch's layout."""
    import torch
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction

    inputs, targets = (
        [torch.from_dlpack(y).requires_grad_() for y in (x, w.T)],
        torch.from_dlpack(labels).long(),
    )

    def run() -> None:
        loss, *_ = LigerFusedLinearCrossEntropyFunction.apply(*inputs, targets)
        torch.autograd.grad(loss, inputs)
        torch.cuda.synchronize()

    run()
    torch.cuda.empty_cache()
    return run, ()


def compiled(loss: Loss, row: Row, x: jax.Array, w: jax.Array, labels: jax.Array) -> timer.Contender:
    loss = functools.partial(
        loss, reduction="none" if row.work == "none" else "mean", transpose_w=row.is_embedding
    )

    def each_tokens(x: jax.Array, w: jax.Array, labels: jax.Array, cotangent: jax.Array) -> Any:
        losses, pull_back = jax.vjp(lambda x, w: loss(x, w, labels), x, w)
        return losses, pull_back(cotangent)

    if row.work == "none":
        return timer.compiled(each_tokens, x, w, labels, timer.normal(2, labels.shape, jnp.float32))
    return timer.compiled(loss if row.work == "alone" else jax.value_and_grad(loss, (0, 1)), x, w, labels)


def contenders(row: Row) -> dict[str, timer.Contender]:
    shape = (row.width, row.vocabulary)[:: -1 if row.is_embedding else 1]
    x, w = (
        timer.normal(0, (row.tokens, row.width), row.dtype),
        timer.normal(1, shape, row.dtype) * row.width**-0.5,
    )
    arrays = x, w, jnp.asarray(np.random.default_rng(0).integers(0, row.vocabulary, row.tokens, np.int32))
    found = {
        "ours": compiled(
            functools.partial(jax_cluster.linear_cross_entropy, implementation="kernel"), row, *arrays
        )
    }
    if row.work == "alone":
        return found | {
            "matmul ceiling": timer.compiled(
                functools.partial(jax_cluster.matmul, implementation="kernel"), x, w
            )
        }
    with timer.exclusive_gpu():  # XLA times its candidates while it compiles.
        found["XLA"] = compiled(on_xla, row, *arrays)
    peers = [
        ("tokamax", "tokamax", functools.partial(compiled, on_tokamax, row)),
        ("Liger", "liger_kernel", liger),
    ]
    for name, package, make in peers if row.with_peers else ():
        if importlib.util.find_spec(package):
            try:
                found[name] = make(*arrays)
            except Exception as error:
                print(f"{row}: skipping {name}, which fails with {error!r:.200}", flush=True)
    return found


def prepare(title: str, row: Row, rounds: int) -> Callable[[], None]:
    found = contenders(row)
    analyses = {name: getattr(run, "memory_analysis", None) for name, (run, _) in found.items()}
    facts = {
        "flops": (2 if row.work == "alone" else 6) * row.tokens * row.vocabulary * row.width,
        "temporaries": {name: analyse().temp_size_in_bytes for name, analyse in analyses.items() if analyse},
    }
    return lambda: results.record(
        "loss", title, str(row), timer.microseconds(found, rounds, calls=2), **facts
    )


def main() -> None:
    timer.run_tables(timer.parser(__doc__, TABLES).parse_args(), TABLES, prepare)


if __name__ == "__main__":
    main()
