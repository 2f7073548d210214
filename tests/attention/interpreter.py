"""What the interpreter lacks for the attention kernels: views of other shapes in a `RefUnion`, atomic adds, votes.

Races between views of different shapes go unnoticed.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as callbacks
from jax._src.pallas.mosaic_gpu.interpret import jaxpr_interpret
from jax.experimental import io_callback

from tests.support import interpreter, interpreter_patches


def interpreted(fn):
    _install()
    return interpreter.interpreted(fn)


class _TiledView:
    """`[..., rows, columns]`, read from `[..., row tile, column tile, row, column]`."""

    def __init__(self, tiles, shape):
        self._tiles, self.shape, self.dtype = tiles, shape, tiles.dtype
        self.size, self.itemsize = tiles.size, tiles.itemsize

    def __getitem__(self, index):
        return self._tiles.swapaxes(-3, -2).reshape(self.shape)[index]


def _share_bytes(members, token, keys):
    memory = callbacks._get_shared_memory()
    buffers = [memory.mem[callbacks.HostAllocationKey.from_array(key)] for key in keys]
    with memory.lock:
        if not hasattr(buffers[0], "shared_bytes"):  # Each warpgroup gets here.
            data = np.full(max(buffer.size for buffer in buffers), 0xFF, np.uint8)  # NaN in every float type.
            buffers[0].shared_bytes = data
            for member, buffer in zip(members, buffers, strict=True):
                view = data[: buffer.size].view(buffer.dtype).reshape(member.transforms[0].shape)
                is_tiled = any(isinstance(t, gpu_core.UntilingTransform) for t in member.transforms)
                buffer._content = _TiledView(view, buffer.shape) if is_tiled else view
    return token


def _add(token, key, transforms, value):
    memory, key = callbacks._get_shared_memory(), callbacks.HostAllocationKey.from_array(key)
    index = memory.access(key, jax.tree.map(int, transforms)).range
    value = np.asarray(value)
    with memory.lock:
        in_strips = memory.mem[key][index].ndim == 3
        memory.mem[key][index] += value.reshape(64, -1, 8).swapaxes(0, 1) if in_strips else value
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
        keys, owners = {}, []
        for member, view in zip(members, avals, strict=True):
            if view not in keys:
                token, keys[view] = allocate(token, view.shape, view.dtype, aval.memory_space)
                owners.append(member)
        share = functools.partial(_share_bytes, owners)
        token = io_callback(share, callbacks.TOKEN_SHAPE_DTYPE, token, list(keys.values()))
        return token, jnp.stack([keys[view] for view in avals])

    def interpret_ptx(self, eqn, token, read_inputs):
        if eqn.params["mgpu_fn"].__name__ == "vote":  # The whole warpgroup votes as one warp.
            return token, [jnp.any(read_inputs()[0])]
        if eqn.params["mgpu_fn"].__name__ != "add_pairs":
            return interpret_inline(self, eqn, token, read_inputs)
        key, value, *leaves = read_inputs()
        transforms, _ = eqn.params["pytree_ref_transforms"].unflatten(leaves)
        return io_callback(_add, callbacks.TOKEN_SHAPE_DTYPE, token, key, transforms, value), []

    jaxpr_interpret.allocate_ref_union = allocate_views
    jaxpr_interpret.JaxprInterpreter._interpret_inline_mgpu_p = interpret_ptx
