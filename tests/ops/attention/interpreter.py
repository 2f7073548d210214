"""What the interpreter lacks for the attention kernels: views of other shapes in a `RefUnion`, and inline PTX.

Races between views of different shapes go unnoticed.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as callbacks
from jax._src.pallas.mosaic_gpu.interpret import jaxpr_interpret
from jax.experimental import io_callback

from tests.support import interpreter, interpreter_patches


def interpreted(fn):
    _install()
    return interpreter.interpreted(fn)


class _TiledView:
    """`[slot, row, column]`, read from bytes that are laid out in tiles of 64 x 64."""

    def __init__(self, data):
        self.shape, self.dtype, self.size, self.itemsize = data.shape, data.dtype, data.size, data.itemsize
        self._tiles = data.reshape(len(data), -1, data.shape[2] // 64, 64, 64)

    def __getitem__(self, index):
        return self._tiles.swapaxes(-3, -2).reshape(self.shape)[index]


def _share_bytes(token, keys):
    memory = callbacks._get_shared_memory()
    buffers = [memory.mem[callbacks.HostAllocationKey.from_array(key)] for key in keys]
    with memory.lock:
        if not hasattr(buffers[0], "shared_bytes"):  # Each warpgroup gets here.
            data = np.full(max(buffer.size for buffer in buffers), 0xFF, np.uint8)  # NaN in every float type.
            buffers[0].shared_bytes = data
            for buffer in buffers:
                view = data[: buffer.size].view(buffer.dtype).reshape(buffer.shape)
                is_whole_tile = view.ndim == 3 and view.itemsize == 2  # See `Tiles.scratch`.
                buffer._content = _TiledView(view) if is_whole_tile else view
    return token


def _add(token, key, transforms, value):
    memory, key = callbacks._get_shared_memory(), callbacks.HostAllocationKey.from_array(key)
    index = memory.access(key, jax.tree.map(int, transforms)).range
    with memory.lock:
        memory.mem[key][index] += np.asarray(value)
    return token


@functools.cache
def _install():
    interpreter_patches.install()
    allocate_union = jaxpr_interpret.allocate_ref_union
    interpret_inline = jaxpr_interpret.JaxprInterpreter._interpret_inline_mgpu_p

    def allocate_views(token, aval, allocate):
        members = jaxpr_interpret.union_members(aval)
        if len(members) < 3 or len(members) != len(aval.refs):
            return allocate_union(token, aval, allocate)
        avals = [jaxpr_interpret._member_inner_aval(member) for member in members]
        keys = {}
        for view in dict.fromkeys(avals):
            token, keys[view] = allocate(token, view.shape, view.dtype, aval.memory_space)
        token = io_callback(_share_bytes, callbacks.TOKEN_SHAPE_DTYPE, token, list(keys.values()))
        return token, jnp.stack([keys[view] for view in avals])

    def interpret_ptx(self, eqn, token, read_inputs):
        if eqn.params["mgpu_fn"].__name__ not in ("add_pairs", "store_matrices"):
            return interpret_inline(self, eqn, token, read_inputs)
        key, value, *leaves = read_inputs()
        transforms, _ = eqn.params["pytree_ref_transforms"].unflatten(leaves)
        if eqn.params["mgpu_fn"].__name__ == "store_matrices":
            token, _ = callbacks.call_swap(
                token=token,
                result_shape_and_dtype=jax.typeof(value),
                mesh_location=self.mesh_location,
                thread=self.thread,
                allocation_key_as_array=key,
                transforms=transforms,
                val=value,
                mask=None,
                source_info=eqn.source_info,
            )
            return token, []
        return io_callback(_add, callbacks.TOKEN_SHAPE_DTYPE, token, key, transforms, value), []

    jaxpr_interpret.allocate_ref_union = allocate_views
    jaxpr_interpret.JaxprInterpreter._interpret_inline_mgpu_p = interpret_ptx
