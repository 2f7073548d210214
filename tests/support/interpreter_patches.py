"""Fills the holes in JAX's Mosaic GPU interpreter. All of this is private API, of jax 0.11.2 and 0.12."""

import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import core
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu import core as gpu_core
from jax._src.pallas.mosaic_gpu import primitives as gpu_primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks as callbacks
from jax._src.pallas.mosaic_gpu.interpret import jaxpr_interpret, race_detection_state, shared_memory
from jax._src.state import discharge, indexing
from jax._src.state import types as state_types
from jax.experimental import io_callback

_BEFORE_0_12 = jax.__version_info__ < (0, 12)
_REGISTERS = shared_memory.get_memory_space_idx(gpu_core.MemorySpace.REGS)

kernel_races = []  # The race detector of each kernel that ran: JAX keeps only the last.


def _wrap(owner, name):
    """Replaces `owner.name` by the decorated function, which gets the original as its first argument."""

    def replace(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return replace


@functools.cache
def install():
    _patch_stores()
    _patch_commit_groups()
    _patch_registers()  # It hands the equations to the patch above one at a time.
    _patch_negative_coordinates()
    _patch_zero_fill()
    _patch_inline_ptx()
    _patch_panels()
    _patch_float32_staging()
    _patch_bookkeeping()


def _patch_registers():
    """`run_state`, a left operand of wgmma in registers, and stores to an accumulator."""

    def allocate(self, token, value):
        token, request = callbacks.call_make_allocation_request_array(
            token=token, compute_unit=self.thread, initial_ref_count=1, memory_space_id=_REGISTERS
        )
        where = {"mesh_location": self.mesh_location, "thread": self.thread}
        return callbacks.call_allocate_buffer(
            token=token, allocation_request_as_array=request, value=value, **where
        )

    def at(self, key):
        return {"mesh_location": self.mesh_location, "thread": self.thread, "allocation_key_as_array": key}

    def is_ref(var):
        return isinstance(var.aval, state_types.AbstractRef)

    def run_state(self, eqn, token, values):
        owned = [i for i, var in enumerate(eqn.invars) if not is_ref(var)]
        for i in owned:
            token, values[i] = allocate(self, token, values[i])
        token, _ = self.interpret(eqn.params["jaxpr"], token, *values)
        for i in owned:
            where = at(self, values[i])
            aval = eqn.invars[i].aval
            token, values[i] = callbacks.call_get(
                token=token, result_shape_and_dtype=aval, transforms=(), **where
            )
            token = callbacks.call_deallocate_buffer(token=token, **where)
        return token, values

    def store_accumulator(self, eqn, token, values):
        key, value = values
        token, _ = callbacks.call_swap(
            token=token,
            result_shape_and_dtype=eqn.invars[1].aval,
            transforms=(),
            val=value,
            mask=None,
            **at(self, key),
        )
        return token, [key] * len(eqn.outvars)

    def wgmma_from_registers(self, eqn, token, values):
        token, values[1] = allocate(self, token, values[1])
        token, results = self._interpret_wgmma_ref_p(eqn, token, lambda: values)
        return callbacks.call_deallocate_buffer(token=token, **at(self, values[1])), results

    def rule_for(eqn):
        if eqn.primitive is gpu_primitives.wgmma_accumulator_store_p:
            return store_accumulator
        if _BEFORE_0_12 and eqn.primitive is discharge.run_state_p:
            return run_state
        if _BEFORE_0_12 and eqn.primitive is gpu_primitives.wgmma_ref_p and not is_ref(eqn.invars[1]):
            return wgmma_from_registers
        return None

    @_wrap(jaxpr_interpret.JaxprInterpreter, "interpret")
    def _(original, self, jaxpr, token, *args):
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

        def read(var):
            return var.val if isinstance(var, core.Literal) else env[var]

        for eqn in jaxpr.eqns:
            if rule := rule_for(eqn):
                token, results = rule(self, eqn, token, [read(var) for var in eqn.invars])
            else:
                inputs = list(dict.fromkeys(var for var in eqn.invars if not isinstance(var, core.Literal)))
                single = types.SimpleNamespace(constvars=[], invars=inputs, eqns=[eqn], outvars=eqn.outvars)
                token, results = original(self, single, token, *map(read, inputs))
            env.update(zip(eqn.outvars, results, strict=False))
        return token, [read(var) for var in jaxpr.outvars]


def _patch_stores():
    """Predicated TMA stores, and TMA reduce-add. Copies run at once, on the thread that issues them."""
    adding, atomic = threading.local(), threading.Lock()

    def is_adding():
        return getattr(adding, "now", False)

    @_wrap(callbacks, "copy_smem_to_gmem")
    def _(original, *, token, predicate, reduction_op, **kwargs):
        if predicate is not None and not predicate:
            return token
        assert reduction_op in (None, "add"), reduction_op
        adding.now = reduction_op == "add"
        try:
            return original(token=token, predicate=None, reduction_op=None, **kwargs)
        finally:
            adding.now = False

    @_wrap(shared_memory.GPUSharedMemory, "store_buffer_content")
    def _(original, self, key, access, value, thread, **kwargs):
        if not is_adding():
            return original(self, key, access, value, thread, **kwargs)
        with atomic:
            old, _, _ = self.get_buffer_content(key, access, thread, **kwargs)
            return original(self, key, access, old + value, thread, **kwargs)

    @_wrap(race_detection_state.GPURaceDetectionState, "check_write")
    def _(original, self, *args, **kwargs):
        # Atomic adds race with plain writes but not with each other, just as reads do.
        return self.check_read(*args, **kwargs) if is_adding() else original(self, *args, **kwargs)


def _patch_commit_groups():
    """A wait for stores counts groups of copies, empty ones included. The interpreter counts copies."""
    record = shared_memory.GPUSharedMemory.add_copy_smem_to_gmem_clocks

    def uncommitted(memory, thread):
        return vars(memory).setdefault("uncommitted", {}).setdefault(thread, [])

    def commit(token, *, thread):
        memory = callbacks._get_shared_memory()
        read, write = memory.clocks[thread].copy(), memory.clocks[thread].copy()
        while copies := uncommitted(memory, thread):
            for group, own in zip((read, write), copies.pop(), strict=True):
                group.update(own)
        record(memory, thread, read, write)
        return token

    @_wrap(shared_memory.GPUSharedMemory, "add_copy_smem_to_gmem_clocks")
    def _(original, self, thread, read_clock, write_clock):
        uncommitted(self, thread).append((read_clock, write_clock))

    @_wrap(callbacks, "copy_smem_to_gmem")
    def _(original, **kwargs):
        token = original(**kwargs)
        return commit(token, thread=kwargs["thread"]) if kwargs["commit_group"] else token

    @_wrap(jaxpr_interpret.JaxprInterpreter, "interpret")
    def _(original, self, jaxpr, token, *args):
        if [eqn.primitive for eqn in jaxpr.eqns] != [gpu_primitives.commit_group_p]:
            return original(self, jaxpr, token, *args)
        return io_callback(commit, callbacks.TOKEN_SHAPE_DTYPE, token, thread=self.thread), []


def _patch_negative_coordinates():
    """TMA reads zeros before an array's start too."""

    @_wrap(shared_memory.GPUSharedMemory, "get_buffer_content")
    def _(original, self, key, access, *args, **kwargs):
        slices = [r for r in access.range if isinstance(r, slice)]
        if all(r.start >= 0 for r in slices):
            return original(self, key, access, *args, **kwargs)
        inside = [
            slice(max(r.start, 0), max(r.stop, 0), r.step) if isinstance(r, slice) else r
            for r in access.range
        ]
        value, layout, clock = original(self, key, type(access)(tuple(inside)), *args, **kwargs)
        if value is not None:
            value = np.pad(value, [(min(max(-r.start, 0), r.stop - r.start), 0) for r in slices])
        return value, layout, clock


def _patch_zero_fill():
    """TMA fills in zero bits. The number 0 would become NaN in float8_e8m0fnu, which lacks it."""

    @_wrap(callbacks, "_pad_to_requested")
    def _(original, value, shape, dtype, fill):
        return original(
            value, shape, dtype, np.uint8(fill).view(dtype) if dtype == jnp.float8_e8m0fnu else fill
        )


def _patch_inline_ptx():
    """That which returns values, or that the race detector must see, and so cannot be skipped."""

    def increment(token, key):
        memory, key = callbacks._get_shared_memory(), callbacks.HostAllocationKey.from_array(key)
        with memory.lock:
            memory.mem[key][(0,)] += 1
            return token, memory.mem[key][(0,)] - np.int32(1)

    @_wrap(jaxpr_interpret.JaxprInterpreter, "_interpret_inline_mgpu_p")
    def _(original, self, eqn, token, read_inputs):
        if eqn.params["mgpu_fn"].__name__ == "vote":  # The whole warpgroup votes as one warp.
            return token, [jnp.any(read_inputs()[0])]
        if eqn.params["mgpu_fn"].__name__ == "fence":
            where = {"mesh_location": self.mesh_location, "thread": self.thread}
            return io_callback(callbacks.commit_smem, callbacks.TOKEN_SHAPE_DTYPE, token=token, **where), []
        if eqn.params["mgpu_fn"].__name__ == "broadcast":
            return token, read_inputs()
        if eqn.params["mgpu_fn"].__name__ != "increment":
            return original(self, eqn, token, read_inputs)
        types = callbacks.TOKEN_SHAPE_DTYPE, jax.ShapeDtypeStruct((), jnp.int32)
        token, old = io_callback(increment, types, token, *read_inputs())
        return token, [old]


def _patch_panels():
    """Where the groups of a `RefUnion` are views of the same shapes, they share their buffers."""

    @_wrap(jaxpr_interpret, "allocate_ref_union")
    def _(original, token, aval, allocate):
        members = jaxpr_interpret.union_members(aval)
        avals = [jaxpr_interpret._member_inner_aval(member) for member in members]
        first_group = avals[: len(avals) // len(aval.refs)]
        if avals != first_group * len(aval.refs):
            return original(token, aval, allocate)
        keys = []
        for member in first_group:
            token, key = allocate(token, member.shape, member.dtype, aval.memory_space)
            keys.append(key)
        return token, jnp.stack(keys * len(aval.refs))

    @_wrap(shared_memory.GPUSharedMemory, "deallocate_buffer")
    def _(original, self, key, *args, **kwargs):
        # A shared buffer would be freed once per view. Shared memory goes when the kernel ends anyway.
        if key.memory_space_id != shared_memory.get_memory_space_idx(gpu_core.MemorySpace.SMEM):
            original(self, key, *args, **kwargs)


def _patch_float32_staging():
    """To TMA a float32 piece is [2, rows, 32], and to threads [rows, 64]. The interpreter must keep one buffer."""

    @_wrap(jaxpr_interpret, "resolve_ref")
    def _(original, aval, keys, transforms):
        key, rest = original(aval, keys, transforms)
        if rest is transforms or transforms[0].dtype != jnp.float32 or transforms[0].alias_group_idx != 0:
            return key, rest
        views = map(jaxpr_interpret._member_inner_aval, jaxpr_interpret.union_members(aval))
        if [(view.ndim, view.shape[-1]) for view in views] != [(5, 32), (4, 64)]:
            return key, rest
        (consumer, buffer, half, rows, _), shape = rest[-1].indices, rest[-1].shape
        indices = (consumer, buffer, rows, indexing.Slice(32 * half, 32))
        return keys[1], (indexing.NDIndexer.from_indices_shape(indices, (*shape[:2], shape[3], 64)),)


def _patch_bookkeeping():
    @_wrap(callbacks, "_clean_up_shared_memory")
    def _(original, token):
        kernel_races.append(callbacks.get_races())
        return original(token)

    for check in ("check_read", "check_write"):

        @_wrap(race_detection_state.GPURaceDetectionState, check)
        def _(original, self, thread, clock, key, *args, **kwargs):
            if key.memory_space_id != _REGISTERS:  # Registers are private, so they cannot race.
                original(self, thread, clock, key, *args, **kwargs)

    compiling, run = threading.Lock(), jax.jit(thread_map._run, static_argnums=0)

    @_wrap(thread_map, "_run_jaxpr")
    def _(original, jaxpr, consts, *args):
        with compiling:  # Or every warpgroup compiles the same program at once.
            program = run.trace(jaxpr, consts, *args).lower().compile()
        program(consts, *args)

    if _BEFORE_0_12:

        @_wrap(shared_memory.Barrier, "deallocate")
        def _(original, self):
            try:
                original(self)
            except ValueError as error:  # Nobody has to see a barrier's last phase before the kernel ends.
                if "had only observed barrier" not in str(error):
                    raise
