"""Whether the installed Pallas, and the assembler under it, can build our kernels."""

import contextlib
import functools
import importlib

from jax_cluster._runtime import hardware, jax_internals

# What the kernels take from modules that have no stable interface. A test keeps this equal to the source.
_NAMES = {
    "jax.experimental.mosaic.gpu": "FragmentedArray WGMMA_LAYOUT c",
    "jax.experimental.mosaic.gpu.utils": """
        bitcast dtype_to_ir_type getelementptr inline_ptx memref_ptr memref_slice thread_idx
    """,
    "jax.experimental.pallas": "MemoryRef Slice cdiv ds loop run_scoped when",
    "jax.experimental.pallas.mosaic_gpu": """
        ACC Barrier ClusterBarrier CompilerParams Layout LoweringSemantics RefType RefUnion SMEM
        ShapeDtypeStruct SwizzleTransform Tiling TilingTransform async_prefetch barrier_arrive barrier_wait
        broadcasted_iota cluster_ref commit_smem commit_smem_to_gmem_group copy_gmem_to_smem copy_smem_to_gmem
        inline_mgpu kernel layout_cast load set_max_registers wait_smem_to_gmem warp_map wgmma
        wgmma_accumulator_load wgmma_wait
    """,
    "jaxlib.mlir.dialects.arith": "CmpIPredicate addi andi cmpi extsi index_castui minui muli ori select shrui xori",
    "jaxlib.mlir.dialects.llvm": "inline_asm ptrtoint",
    "jaxlib.mlir.dialects.memref": "load",
    "jaxlib.mlir.dialects.vector": "extract",
    "jaxlib.mlir.ir": "IndexType IntegerType Type Value VectorType",
    "jaxlib.mlir.passmanager": "PassManager",
}
# For `fence.sync_restrict`. The next newest of our instructions, `red.v2.f32`, needs 8.1.
_OLDEST_PTX = (8, 6)


def obstacle() -> str | None:
    """Why Pallas kernels cannot be built, if they cannot."""
    # With no GPU, a kernel is interpreted, or assembled for another machine and perhaps on it.
    return _changed_interface() or (_old_assembler() if hardware.device_info().compute_capability else None)


@functools.cache
def _changed_interface() -> str | None:
    for module_name, names in _NAMES.items():
        try:
            module = importlib.import_module(module_name)
        except Exception as error:  # Whatever a half-matching installation raises.
            return f"Pallas has changed, and {module_name} cannot be imported ({error})"
        if missing := [name for name in names.split() if not hasattr(module, name)]:
            more = f" and {len(missing) - 1} more names" if len(missing) > 1 else ""
            return f"Pallas has changed, and {module_name} lacks {missing[0]}{more}"
    return None


@functools.cache
def _old_assembler() -> str | None:
    newest = jax_internals.newest_ptx()
    if newest is None or newest >= _OLDEST_PTX:
        return None
    has, needs = (".".join(map(str, version)) for version in (newest, _OLDEST_PTX))
    return f"the kernels need PTX {needs}, and this ptxas stops at {has}; install that of CUDA 12.8 or later"


# Importing Mosaic tells its custom call where its runtime lies. A program that was exported is never traced here.
with contextlib.suppress(Exception):  # `obstacle` names the cause.
    importlib.import_module("jax.experimental.mosaic.gpu")
