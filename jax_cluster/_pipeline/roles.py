"""The launch of a kernel whose blocks have some consumer warpgroups, and one more for the producers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

# The axes that every kernel has. With clusters, `BLOCK` counts those.
BLOCK, WARPGROUP = (
    "block",
    "warpgroup",
)
_REDUCTION_BYTES = 1024  # Pallas rounds each buffer up to this.

Tree = Any  # A pytree: of arrays or their types outside a kernel, and of refs inside it.


class Registers(NamedTuple):
    """Those of each thread, once the producers have given up their spare ones."""

    producer: int
    consumer: int


def launch(
    kernel: Callable[..., None],
    *,
    name: str,
    consumers: int,
    blocks: int,
    results: Tree,
    scratch: Sequence[Tree],
    approximate_math: bool,
    cluster: Mapping[str, int] | None = None,
    outer_grid: Mapping[str, int] | None = None,
    reduces_across_warps: bool = False,
) -> Callable[..., Tree]:
    """The function from inputs to results that runs `kernel(*inputs, *results, *scratch)` on refs.

    Pallas `reduces_across_warps` only in a kernel that has one warpgroup, and no axis for it.
    """
    grid, cluster = {**(outer_grid or {}), BLOCK: blocks}, cluster or {}
    return plgpu.kernel(
        kernel,
        out_type=results,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        cluster=tuple(cluster.values()),
        cluster_names=tuple(cluster),
        num_threads=None if reduces_across_warps else consumers + 1,
        thread_name=None if reduces_across_warps else WARPGROUP,
        kernel_name=f"jax_cluster_{name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # Only there can a peer's shared memory be sliced.
            unsafe_no_auto_barriers=True,  # Every access to shared memory has its own wait and commit.
            approx_math=approximate_math,
            reduction_scratch_bytes=_REDUCTION_BYTES * reduces_across_warps,
        ),
    )


def run_roles(
    warpgroup: jax.Array,
    producers: Sequence[Callable[[], None]],
    consume: Callable[[jax.Array], None],
    *,
    registers: Registers | None,
    one_producer_has_all_warps: bool = False,
) -> None:
    """Gives each of up to four producers a warp of the last warpgroup. The others call `consume(warpgroup)`."""
    consumers = lax.axis_size(WARPGROUP) - 1

    @pl.when(warpgroup == consumers)
    def _() -> None:
        if registers:
            plgpu.set_max_registers(registers.producer, action="decrease")
        if one_producer_has_all_warps:
            (produce,) = producers
            return produce()

        @plgpu.warp_map
        def _(warp: jax.Array) -> None:
            for index, produce in enumerate(producers):
                pl.when(warp == index)(produce)

    @pl.when(warpgroup < consumers)
    def _() -> None:
        if registers:  # Before any accumulator exists, or ptxas serialises the wgmmas.
            plgpu.set_max_registers(registers.consumer, action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # Shared memory must outlive the stores that read it.
