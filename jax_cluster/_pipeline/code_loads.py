"""The PTX that loads and widens `[64, 64]` codes. Mosaic can neither transpose 4-bit numbers nor widen most of them.

Each thread reads just the bytes of its own registers, so the codes may lie in their plain order, either way round.
A register is a pair of neighbouring columns. Its two codes are first spread over its halves, and then become floats
by bit operations, as in FasterTransformer (Kim et al., 2022).
"""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jax_cluster._pipeline.registers import MATRIX, PANEL, ROWS, STRIP
from jax_cluster.primitives.scalar import Index
from jax_cluster.primitives.smem import Ref

PAIRS = 16  # Of each thread: in each of 8 strips, rows g and g + 8 of its warp's 16, columns 2t and 2t + 1.
_PANEL, _ROW, _COLUMN = (f"${PAIRS + i}" for i in range(3))
_AND_XOR, _AND_OR = 0x6A, 0xEA  # lop3's tables for (a & b) ^ c and (a & b) | c.


@dataclasses.dataclass(frozen=True)
class CodeLoad:
    dtype: np.dtype
    wide: np.dtype
    row_bytes: int  # Of the panel, and of its swizzle.
    transposes: bool

    @property
    def excess(self) -> float:
        """By which the results exceed the codes. It is left for the caller, who may have a zero point to add to it."""
        if not jnp.issubdtype(self.dtype, jnp.integer) or self._is_wider_than_mantissa:
            return 0
        return self._unit_steps - jnp.iinfo(self.dtype).min

    @property
    def ptx(self) -> str:
        """The results are $0 to $15. Then come the panel's address, and the row and the column there."""
        loads = self._transposing_loads() if self.transposes else self._plain_loads()
        names = "g, t, w, first, second, at, pick, shift, x, y, a0, a1, b0, b1"
        return "\n".join([f"{{ .reg .b32 {names}; .reg .b16 half;", *self._own_place(), *loads, "}"])

    @property
    def _bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.dtype)

    @property
    def _unit_steps(self) -> int:
        """From this number up, the mantissa counts in ones."""
        return 1 << jnp.finfo(self.wide).nmant

    @property
    def _is_wider_than_mantissa(self) -> bool:
        return self._bits > jnp.finfo(self.wide).nmant

    def _own_place(self) -> Iterator[str]:
        yield "mov.u32 x, %tid.x; and.b32 t, x, 3; bfe.u32 g, x, 2, 3; bfe.u32 w, x, 5, 2;"

    def _address(self, name: str) -> Iterator[str]:
        """Of row x and column y. The swizzle repeats every 8 rows, and only trades pieces of 16 bytes."""
        yield f"shr.u32 y, y, {8 // self._bits - 1}; mad.lo.u32 x, x, {self.row_bytes}, y;"
        yield f"shr.u32 y, x, 3; lop3.b32 x, y, {self.row_bytes - 16}, x, {_AND_XOR}; add.u32 {name}, x, {_PANEL};"

    def _plain_loads(self) -> Iterator[str]:
        yield f"mad.lo.u32 x, w, 16, g; add.u32 x, x, {_ROW}; mad.lo.u32 y, t, 2, {_COLUMN};"
        yield from self._address("first")
        for strip, lower in itertools.product(range(PANEL // STRIP), range(2)):
            piece, byte = divmod(strip * self._bits, 16)
            yield f"xor.b32 at, first, {16 * piece};"
            yield f"ld.shared.u{2 * self._bits} x, [at + {byte + 8 * lower * self.row_bytes}];"
            if self._bits == 4:
                yield "mul.lo.u32 x, x, 0x1001;"
            elif self.dtype == jnp.int8:
                yield "prmt.b32 x, x, x, 0x1100;"
            yield from self._to_floats(f"${2 * strip + lower}")

    def _transposing_loads(self) -> Iterator[str]:
        """A pair's codes are in two rows. Of 4-bit ones a thread reads all 16 of its warp's, and picks two."""
        for name, row in (("first", 0), ("second", 1)):
            yield f"mad.lo.u32 x, t, 2, {_ROW}; add.u32 x, x, {row}; mad.lo.u32 y, w, 16, {_COLUMN};"
            yield "add.u32 y, y, g;" if self._bits == 8 else ""
            yield from self._address(name)
        if self._bits == 4:
            yield "shr.u32 x, g, 1; mad.lo.u32 pick, x, 0x101, 0x400; and.b32 x, g, 1; shl.b32 shift, x, 2;"
        for strip in range(PANEL // STRIP):
            offset = strip * STRIP * self.row_bytes
            for word, name in (("a", "first"), ("b", "second")):
                if self._bits == 4:
                    yield f"ld.shared.v2.u32 {{{word}0, {word}1}}, [{name} + {offset}];"
                else:
                    yield from (f"ld.shared.u8 {word}{i}, [{name} + {offset + 8 * i}];" for i in range(2))
            for lower in range(2):
                if self._bits == 4:
                    yield f"prmt.b32 x, a{lower}, b{lower}, pick; shr.u32 x, x, shift;"
                else:
                    yield f"mad.lo.u32 x, b{lower}, {1 << (16 if self.dtype == jnp.int8 else 8)}, a{lower};"
                yield from self._to_floats(f"${2 * strip + lower}")

    def _to_floats(self, result: str) -> Iterator[str]:
        """Each half of x begins with a code, and the rest may be anything. But float8 codes are its first two bytes."""
        info, pair = jnp.finfo(self.wide), "bf16x2" if self.wide == jnp.bfloat16 else "f16x2"
        if self.dtype == jnp.float8_e4m3fn:
            yield f"cvt.u16.u32 half, x; cvt.rn.f16x2.e4m3x2 {result}, half;"
        elif self.dtype == jnp.float4_e2m1fn:
            # Its three bits become the exponent's last two and the mantissa's first. Then only the bias differs.
            place = info.nmant - 1
            yield f"shl.b32 y, x, 12; and.b32 y, y, {_twice(0x8000)}; shl.b32 x, x, {place};"
            yield f"lop3.b32 x, x, {_twice(7 << place)}, y, {_AND_OR};"
            yield f"mov.b32 y, {_twice(self._bits_of(2.0**-info.minexp))}; mul.rn.{pair} {result}, x, y;"
        elif self._is_wider_than_mantissa:  # (128 + the low bits) - (128, or with the sign bit 256)
            base = _twice(self._bits_of(self._unit_steps))
            yield f"lop3.b32 y, x, {_twice(0x80)}, {base}, {_AND_OR};"
            yield f"lop3.b32 x, x, {_twice(0x7F)}, {base}, {_AND_OR}; sub.rn.{pair} {result}, x, y;"
        else:  # The excess of a signed code flips its sign bit.
            mask, excess = _twice((1 << self._bits) - 1), _twice(self._bits_of(self.excess))
            yield f"lop3.b32 {result}, x, {mask}, {excess}, {_AND_XOR};"

    def _bits_of(self, value: float) -> int:
        return int(np.array(value, self.wide).view(np.uint16))


def _twice(half: int) -> str:
    return hex(half * 0x10001)


def load_codes(load: CodeLoad, panel: Ref, row: Index, column: Index) -> jax.Array:
    """From a swizzled panel, at a row and a column that are multiples of 64."""
    arguments = plgpu.RefType((plgpu.SwizzleTransform(load.row_bytes),)), *[plgpu.Layout.WG_SPLAT] * 2

    @plgpu.inline_mgpu(
        arg_types=arguments, return_type=plgpu.ShapeDtypeStruct((ROWS, PANEL), load.wide, MATRIX)
    )
    def widen(_: object, ref: ir.Value, *corner: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32, pair = (
            ir.IntegerType.get_signless(32),
            ir.VectorType.get((2,), mosaic.dtype_to_ir_type(load.wide)),
        )
        words = mosaic.inline_ptx(
            load.ptx,
            llvm.ptrtoint(i32, mosaic.memref_ptr(ref)),
            *(x.registers.item() for x in corner),
            result_types=[i32] * PAIRS,
            has_side_effects=True,
        )
        registers = np.array([mosaic.bitcast(word, pair) for word in words], object)
        shape = mgpu.WGMMA_LAYOUT.registers_shape((ROWS, PANEL))
        return mgpu.FragmentedArray(
            _registers=registers.reshape(shape), _layout=mgpu.WGMMA_LAYOUT, _is_signed=None
        )

    return widen(panel, jnp.int32(row), jnp.int32(column))
