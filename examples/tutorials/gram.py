"""A cluster kernel in Pallas: the Gram matrix `x.T @ x` of each tall matrix in a batch.

One block per matrix would leave most of the chip idle. So a cluster of blocks shares each matrix's rows, and
adds up through distributed shared memory.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_cluster import primitives

ROWS, COLUMNS, STAGES = 128, 64, 4


def gram(x: jax.Array, cluster_size: int = 4) -> jax.Array:
    """bfloat16 `[batch, rows, 64]` to float32 `[batch, 64, 64]`, for any number of rows."""
    batch, rows, columns = x.shape
    if columns != COLUMNS or x.dtype != jnp.bfloat16:
        raise ValueError(f"x must be bfloat16 [batch, rows, {COLUMNS}]; got {x.dtype} {x.shape}")
    steps = pl.cdiv(rows, ROWS * cluster_size)

    def kernel(x_gmem, out_gmem, tiles, ring_barriers, sum_smem, cluster_barrier):
        (for_tma,), (for_wgmma,) = tiles
        ring, matrix, rank = primitives.Ring(ring_barriers), lax.axis_index("matrix"), lax.axis_index("rank")

        @pl.when(lax.axis_index("warpgroup") == 0)
        def produce():
            @pl.loop(0, steps)
            def _(step):  # Rows past the end arrive as zeros.
                ring.load(step, (x_gmem.at[matrix, pl.ds((rank * steps + step) * ROWS, ROWS)], for_tma))

        def accumulate(accumulator):
            @pl.loop(0, steps)
            def _(step):
                ring.wait(step)
                tile = for_wgmma.at[ring.slot(step)]
                plgpu.wgmma(accumulator, tile.transpose((1, 0)), tile)
                plgpu.wgmma_wait(0)
                ring.release(step)

            return accumulator[...]

        @pl.when(lax.axis_index("warpgroup") == 1)
        def consume():
            ring.open()
            total = pl.run_scoped(accumulate, plgpu.ACC((COLUMNS, COLUMNS), jnp.float32))
            if cluster_size > 1:
                total = primitives.cluster_sum(total, sum_smem, cluster_barrier, "rank")

            @pl.when(rank == 0)
            def _():
                primitives.store_through(total, sum_smem, out_gmem.at[matrix])
                plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((batch, COLUMNS, COLUMNS), jnp.float32),
        scratch_types=(
            primitives.panels(x.dtype, (STAGES, ROWS)),
            primitives.Ring.barriers(STAGES, consumers=1),
            primitives.tiled_smem((COLUMNS, COLUMNS), jnp.float32),
            plgpu.ClusterBarrier(collective_axes=("rank",)) if cluster_size > 1 else None,
        ),
        grid=(batch,),
        grid_names=("matrix",),
        cluster=(cluster_size,),
        cluster_names=("rank",),
        num_threads=2,
        thread_name="warpgroup",
        kernel_name="gram",
    )(x)


if __name__ == "__main__":  # Needs a Hopper GPU.
    x = jax.random.randint(jax.random.key(0), (8, 5000, COLUMNS), -3, 4).astype(jnp.bfloat16)
    print("error:", jnp.abs(jax.jit(gram)(x) - jnp.matmul(x.mT, x, preferred_element_type=jnp.float32)).max())
