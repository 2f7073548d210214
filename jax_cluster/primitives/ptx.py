"""The instructions that Pallas has no call for. The only other inline PTX is in `_pipeline/code_loads.py`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector

from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

WARPGROUP_THREADS = 128


def _named_barrier(instruction: str, barrier_id: Index, warpgroups: int) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT,))
    def emit(_: object, barrier: mgpu.FragmentedArray) -> None:
        text = f"{instruction} $0, {warpgroups * WARPGROUP_THREADS};"
        mosaic.inline_ptx(text, barrier.registers.item(), convergent=True)

    emit(jnp.int32(barrier_id))


def named_barrier_sync(barrier_id: Index, warpgroups: int) -> None:
    """Arrives on one of the block's 16 hardware barriers, and waits until `warpgroups` have."""
    _named_barrier("bar.sync", barrier_id, warpgroups)


def named_barrier_arrive(barrier_id: Index, warpgroups: int) -> None:
    """Like `named_barrier_sync`, without waiting."""
    _named_barrier("bar.arrive", barrier_id, warpgroups)


def add_to_global(destination: Ref, value: jax.Array) -> None:
    """Atomically adds a float32 `[64, n]` array in the WGMMA layout to global memory.

    Each instruction adds two columns, where `plgpu.atomic_add` adds one and so touches every sector twice.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WGMMA))
    def add_pairs(_: object, ref: ir.Value, array: mgpu.FragmentedArray) -> None:
        row_stride = ref.type.get_strides_and_offset()[0][0]
        corner = next(iter(array.layout.thread_idxs((64, 8))))
        address = mosaic.memref_ptr(mosaic.memref_slice(ref, corner))
        for number, pair in enumerate(array.registers.flat):
            strip, lower = divmod(number, 2)  # A thread holds two rows, 8 apart.
            offset = 4 * (8 * strip + 8 * lower * row_stride)
            halves = (vector.extract(pair, [], [i]) for i in range(2))
            mosaic.inline_ptx(
                f"red.relaxed.gpu.global.add.v2.f32 [$0 + {offset}], {{$1, $2}};", address, *halves
            )

    add_pairs(destination, value)


def store_rows(destination: Ref, rows: jax.Array, column: Index, value: jax.Array) -> None:
    """`destination[rows, column:] = value` in global memory, from a `[64, n]` array in the WGMMA layout.

    `rows` is `[64, 8]`, with equal columns. Negative rows are dropped, and so is what overhangs the last column. Both
    `column` and the destination's width are multiples of 8, and n of 32.
    """
    width, size = destination.shape[1], value.dtype.itemsize
    matrix = plgpu.Layout.WGMMA
    # Strips in a store. One of 16-bit numbers would fill only half a sector.
    together = 4 if size == 2 else 1

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), matrix, plgpu.Layout.WG_SPLAT, matrix))
    def store_pairs(_: object, ref: ir.Value, *arrays: mgpu.FragmentedArray) -> None:
        i32, (rows, column, value) = ir.IntegerType.get_signless(32), arrays
        lane = arith.andi(mosaic.thread_idx(), mgpu.c(3, i32))
        first = arith.addi(column.registers.item(), arith.muli(lane, mgpu.c(2 * together, i32)))
        offset = arith.muli(first, mgpu.c(size, i32))
        origin = mosaic.getelementptr(mosaic.memref_ptr(ref), [offset], ir.IntegerType.get_signless(8))
        words = [mosaic.bitcast(x, ir.IntegerType.get_signless(16 * size)) for x in value.registers.flat]
        for lower, row in enumerate(rows.registers.flat):  # A thread holds two rows, 8 apart.
            address, is_wanted = _own_row(origin, row, width * size)
            for strip in range(0, len(words) // 2, together):
                own = words[lower::2][strip : strip + together]
                is_inside = arith.cmpi(arith.CmpIPredicate.slt, first, mgpu.c(width - 8 * strip, i32))
                kind, registers = (".v4", "{$1, $2, $3, $4}") if together > 1 else ("", "$1")
                mosaic.inline_ptx(
                    f"st.global{kind}.b{16 * size} [$0 + {8 * strip * size}], {registers};",
                    address,
                    *(_transposed_in_quad(own, lane) if together > 1 else own),
                    predicate=arith.andi(is_wanted, is_inside),
                )

    store_pairs(destination, rows, jnp.int32(column), value)


def _transposed_in_quad(words: list[ir.Value], lane: ir.Value) -> list[ir.Value]:
    """Word i of lane j becomes word j of lane i, by trading one bit of the two numbers at a time."""
    words = list(words)
    for bit, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
        own_bit, high = arith.andi(lane, mgpu.c(bit, lane.type)), low + bit
        is_high = arith.cmpi(arith.CmpIPredicate.ne, own_bit, mgpu.c(0, lane.type))
        received = mosaic.inline_ptx(
            f"shfl.sync.bfly.b32 $0, $1, {bit}, 31, 0xffffffff;",
            arith.select(is_high, words[low], words[high]),
            result_types=lane.type,
            has_side_effects=True,
            convergent=True,
        )
        words[low] = arith.select(is_high, received, words[low])
        words[high] = arith.select(is_high, words[high], received)
    return words


def store_entries(destination: Ref, rows: jax.Array, value: jax.Array) -> None:
    """Like `store_rows`, into a float32 vector. `value` is `[64, 8]` with equal columns too."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.Layout.WGMMA, plgpu.Layout.WGMMA))
    def store_singles(
        _: object, ref: ir.Value, rows: mgpu.FragmentedArray, value: mgpu.FragmentedArray
    ) -> None:
        for row, pair in zip(rows.registers.flat, value.registers.flat, strict=True):
            address, is_wanted = _own_row(mosaic.memref_ptr(ref), row, 4)
            mosaic.inline_ptx(
                "st.global.f32 [$0], $1;", address, vector.extract(pair, [], [0]), predicate=is_wanted
            )

    store_singles(destination, rows, value)


def load_rows(source: Ref, rows: jax.Array, column: Index, width: int) -> jax.Array:
    """`source[rows, column : column + width]` from 32-bit numbers in global memory, in the WGMMA layout.

    `rows` is as in `store_rows`, and nothing may overhang. A source with one column gives it `width` times.
    """
    matrix, is_vector = plgpu.Layout.WGMMA, source.shape[1] == 1

    @plgpu.inline_mgpu(
        arg_types=(_only_read(), matrix, plgpu.Layout.WG_SPLAT),
        return_type=plgpu.ShapeDtypeStruct((64, width), jnp.dtype(jnp.int32), matrix),
    )
    def load_pairs(
        _: object, ref: ir.Value, rows: mgpu.FragmentedArray, column: mgpu.FragmentedArray
    ) -> mgpu.FragmentedArray:
        i32, origin = ir.IntegerType.get_signless(32), mosaic.memref_ptr(ref)
        if not is_vector:
            lane = arith.andi(mosaic.thread_idx(), mgpu.c(3, i32))
            first = arith.addi(column.registers.item(), arith.muli(lane, mgpu.c(2, i32)))
            origin = mosaic.getelementptr(origin, [first], i32)
        addresses = [_own_row(origin, row, 4 * source.shape[1])[0] for row in rows.registers.flat]
        result = mgpu.FragmentedArray.splat(mgpu.c(0, i32), (64, width), rows.layout, is_signed=True)
        for number in range(result.registers.size):
            strip, lower = divmod(number, 2)  # A thread holds two rows, 8 apart.
            text = f"ld.global.nc.b64 $0, [$1 + {32 * strip}];"
            if is_vector:
                text = "{ .reg .b32 x; ld.global.nc.b32 x, [$1]; mov.b64 $0, {x, x}; }"
            pair = mosaic.inline_ptx(text, addresses[lower], result_types=ir.IntegerType.get_signless(64))
            result.registers.flat[number] = mosaic.bitcast(pair, ir.VectorType.get((2,), i32))
        return result

    return jax.lax.bitcast_convert_type(load_pairs(source, rows, jnp.int32(column)), source.dtype)


def _only_read() -> plgpu.RefType:
    """From jax 0.12 a kernel's inputs must be declared so."""
    flags: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(**flags)


def store_records(destination: Ref, rows: jax.Array, *columns: jax.Array) -> None:
    """`destination[rows, i] = columns[i]`, from int32 vectors with an entry a thread. Negative rows are dropped.

    A row is a multiple of 16 bytes. What is left of it may get anything.
    """
    layout, width = plgpu.Layout.WG_STRIDED((WARPGROUP_THREADS,), vec_size=1), destination.shape[1]

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), *[layout] * (1 + len(columns))))
    def store_words(
        _: object, ref: ir.Value, rows: mgpu.FragmentedArray, *values: mgpu.FragmentedArray
    ) -> None:
        address, is_wanted = _own_row(mosaic.memref_ptr(ref), rows.registers.item(), 4 * width)
        words = [vector.extract(value.registers.item(), [], [0]) for value in values] * 2
        for i in range(0, width, 4):
            text = f"st.global.v4.b32 [$0 + {4 * i}], {{$1, $2, $3, $4}};"
            mosaic.inline_ptx(text, address, *words[i : i + 4], predicate=is_wanted)

    store_words(destination, rows, *columns)


def _own_row(origin: ir.Value, pair: ir.Value, row_bytes: int) -> tuple[ir.Value, ir.Value]:
    """The 64-bit address of the row that a register names, and whether that row is not negative."""
    row, i64 = vector.extract(pair, [], [0]), ir.IntegerType.get_signless(64)
    offset = arith.muli(arith.extsi(i64, row), mgpu.c(row_bytes, i64))
    is_wanted = arith.cmpi(arith.CmpIPredicate.sge, row, mgpu.c(0, row.type))
    return arith.addi(llvm.ptrtoint(i64, origin), offset), is_wanted


def store_operand(destination: Ref, value: jax.Array) -> None:
    """`destination[...] = value`, from a 16-bit `[64, n]` array in the WGMMA layout to a `tiled_smem`.

    Each instruction stores the four registers that a wgmma takes as one left operand. Mosaic's own store takes them
    in another order, so a value that is put to both uses would be copied from register to register.
    """
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(transforms), plgpu.Layout.WGMMA))
    def store_matrices(_: object, ref: ir.Value, array: mgpu.FragmentedArray) -> None:
        i32, panels = ir.IntegerType.get_signless(32), array.shape[1] // 64

        def field(first_bit: int, bits: int, times: int) -> ir.Value:
            shifted = arith.shrui(mosaic.thread_idx(), mgpu.c(first_bit, i32))
            return arith.muli(arith.andi(shifted, mgpu.c((1 << bits) - 1, i32)), mgpu.c(times, i32))

        # Lane i gives the address of row i % 16 of its warp's 16, in strip i // 16 of the two.
        rows = field(0, 3, 128), field(3, 1, 1024 * panels), field(5, 2, 2048 * panels)
        in_tile = functools.reduce(arith.ori, rows, arith.xori(field(0, 3, 16), field(4, 1, 16)))
        first = arith.addi(llvm.ptrtoint(i32, mosaic.memref_ptr(ref)), in_tile)
        words = [mosaic.bitcast(pair, i32) for pair in array.registers.flat]
        for number in range(len(words) // 4):
            panel, strips = divmod(number, 4)
            mosaic.inline_ptx(
                f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0 + {1024 * panel}], {{$1, $2, $3, $4}};",
                arith.xori(first, mgpu.c(32 * strips, i32)),
                *words[4 * number : 4 * number + 4],
                convergent=True,
            )

    store_matrices(destination, value)


def clear_rows(panel: Ref, first: jax.Array) -> None:
    """In one warp, `panel[first:] = 0` for a 16-bit `swizzled_smem` panel. The swizzle keeps a row's bytes in it."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType((plgpu.SwizzleTransform(128),)), plgpu.Layout.WG_SPLAT))
    def clear(_: object, ref: ir.Value, first: mgpu.FragmentedArray) -> None:
        i32 = ir.IntegerType.get_signless(32)
        lane = arith.andi(mosaic.thread_idx(), mgpu.c(31, i32))
        mosaic.inline_ptx(
            f"""{{ .reg .b32 at, end; .reg .pred more;
            mad.lo.u32 at, $1, 128, $0; mad.lo.u32 at, $2, 16, at; add.u32 end, $0, {128 * panel.shape[0]};
            AGAIN: setp.lt.u32 more, at, end;
            @more st.shared.v4.b32 [at], {{0, 0, 0, 0}}; add.u32 at, at, 512;
            vote.sync.any.pred more, more, 0xffffffff; @more bra AGAIN; }}""",
            llvm.ptrtoint(i32, mosaic.memref_ptr(ref)),
            first.registers.item(),
            lane,
            convergent=True,
        )

    clear(panel, first)


GATHERED_ROWS = 16  # At a time: each thread of a warpgroup copies 16 bytes.


def start_gather(destination: Ref, rows: Ref, sources: Ref, first: Index, column: Index) -> None:
    """In a warpgroup, starts filling a 16-bit `swizzled_smem` panel with `rows[sources[first:], column:]`.

    Past the end of `sources` its last entry repeats, and past the last column there are zeros.
    """
    (height, _), (_, width), (count,) = destination.shape, rows.shape, sources.shape
    splat = plgpu.Layout.WG_SPLAT
    refs = plgpu.RefType((plgpu.SwizzleTransform(128),)), _only_read(), _only_read()

    @plgpu.inline_mgpu(arg_types=(*refs, splat, splat))
    def gather(
        _: object, panel: ir.Value, array: ir.Value, indices: ir.Value, *corner: mgpu.FragmentedArray
    ) -> None:
        i32, (first, column) = ir.IntegerType.get_signless(32), (x.registers.item() for x in corner)
        thread = arith.andi(mosaic.thread_idx(), mgpu.c(WARPGROUP_THREADS - 1, i32))
        row, chunk = arith.shrui(thread, mgpu.c(3, i32)), arith.andi(thread, mgpu.c(7, i32))
        swizzled = arith.muli(arith.xori(thread, arith.andi(row, mgpu.c(7, i32))), mgpu.c(16, i32))
        target = arith.addi(llvm.ptrtoint(i32, mosaic.memref_ptr(panel)), swizzled)
        column = arith.addi(column, arith.muli(chunk, mgpu.c(8, i32)))
        is_inside = arith.cmpi(arith.CmpIPredicate.slt, column, mgpu.c(width, i32))
        size = arith.select(is_inside, mgpu.c(16, i32), mgpu.c(0, i32))
        origin = mosaic.getelementptr(
            mosaic.memref_ptr(array),
            [arith.select(is_inside, column, mgpu.c(0, i32))],
            array.type.element_type,
        )

        def source_of(offset: int) -> ir.Value:
            index = arith.minui(
                arith.addi(arith.addi(first, row), mgpu.c(offset, i32)), mgpu.c(count - 1, i32)
            )
            return memref.load(indices, [arith.index_castui(ir.IndexType.get(), index)])

        offsets = range(0, height, GATHERED_ROWS)
        for offset, source in zip(offsets, [source_of(offset) for offset in offsets], strict=True):
            mosaic.inline_ptx(
                f"{{ .reg .b64 from; mad.wide.u32 from, $1, {2 * width}, $2; "
                f"cp.async.cg.shared.global [$0 + {128 * offset}], [from], 16, $3; }}",
                target,
                source,
                origin,
                size,
            )
        mosaic.inline_ptx("cp.async.commit_group;")

    gather(destination, rows, sources, jnp.int32(first), jnp.int32(column))


def wait_for_gathers(later: int) -> None:
    """Waits for all but a thread's `later` latest gathers, and orders them before the wgmmas that follow."""
    _order_memory(f"cp.async.wait_group {later}; fence.proxy.async.shared::cta;")


def any_in_warp(flags: jax.Array) -> jax.Array:
    """Whether any of a warp's 16 rows of a WGMMA-layout array is true. The scalar may differ between warps."""

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA,),
        return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(bool), plgpu.Layout.WG_SPLAT),
    )
    def vote(_: object, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        own = [vector.extract(pair, [], [i]) for pair in array.registers.flat for i in range(2)]
        mine = functools.reduce(arith.ori, own)
        anyone = mosaic.inline_ptx(
            "vote.sync.any.pred $0, $1, 0xffffffff;",
            mine,
            result_types=mine.type,
            has_side_effects=True,
            convergent=True,
        )
        return mgpu.FragmentedArray.splat(anyone, (), is_signed=False)

    return vote(flags)


_SCALAR = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), plgpu.Layout.WG_SPLAT)


def start_increment(counter: Ref) -> jax.Array:
    """In one warp, adds 1 to an int32 `[1]` in global memory. `from_first_lane` waits, and gives its old value.

    ptxas would turn an `add`, or an `inc` with no bound, into one for the whole warp, which waits at once.
    """

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=_SCALAR)
    def increment(_: object, ref: ir.Value) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        lane = arith.andi(mosaic.thread_idx(), mgpu.c(31, i32))
        old = mosaic.inline_ptx(
            "{ .reg .pred first; setp.eq.s32 first, $2, 0; "
            "@first atom.relaxed.gpu.global.inc.u32 $0, [$1], 0x7fffffff; }",
            mosaic.memref_ptr(ref),
            lane,
            result_types=i32,
            has_side_effects=True,
        )
        return mgpu.FragmentedArray.splat(old, (), is_signed=True)

    return increment(counter)


def from_first_lane(value: jax.Array) -> jax.Array:
    """The int32 that a warp's first thread holds."""

    @plgpu.inline_mgpu(arg_types=(plgpu.Layout.WG_SPLAT,), return_type=_SCALAR)
    def broadcast(_: object, own: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        first = mosaic.inline_ptx(
            "shfl.sync.idx.b32 $0, $1, 0, 31, 0xffffffff;",
            own.registers.item(),
            result_types=own.mlir_dtype,
            has_side_effects=True,
            convergent=True,
        )
        return mgpu.FragmentedArray.splat(first, (), is_signed=True)

    return broadcast(value)


def _order_memory(instructions: str) -> None:
    """Without the clobber, LLVM may sink a load past them: to when a peer has exited, say."""

    @plgpu.inline_mgpu()
    def emit(_: object) -> None:
        llvm.inline_asm(ir.Type.parse("!llvm.void"), [], instructions, "~{memory}", has_side_effects=True)

    emit()


def finish_loads() -> None:
    """Keeps earlier loads before a later arrival on a barrier, even if their values are used only long after."""
    _order_memory("")


def cluster_fence() -> None:
    """Orders this warpgroup's earlier reads and writes before its later ones, as the whole cluster sees them."""
    _order_memory("fence.acq_rel.cluster;")


def release_shared_memory() -> None:
    """Widens the next arrival on a barrier from this block to its cluster, for this block's shared memory."""
    _order_memory("fence.release.sync_restrict::shared::cta.cluster;")


def acquire_shared_memory() -> None:
    """Widens the last wait on a barrier likewise, for the shared memory of the whole cluster."""
    _order_memory("fence.acquire.sync_restrict::shared::cluster.cluster;")


def whole_cluster_sync(*, relaxed: bool = False) -> None:
    """Meets every thread of the cluster that has not exited, and orders all their reads and writes.

    `relaxed` is a quarter of a microsecond quicker, and orders only what `release_shared_memory` has released.
    """
    arrive = "relaxed" if relaxed else "release"
    _order_memory(f"barrier.cluster.arrive.{arrive}.aligned; barrier.cluster.wait.acquire.aligned;")


def async_proxy_fence() -> None:
    """Orders the shared-memory accesses that a warp has made, or waited for, before later TMA and wgmma.

    Unlike `plgpu.commit_smem`, it works in a single warp and syncs nothing.
    """

    @plgpu.inline_mgpu()
    def fence(_: object) -> None:
        mosaic.inline_ptx("fence.proxy.async.shared::cta;")

    fence()
