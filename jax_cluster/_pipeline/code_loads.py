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
_AND_XOR, _AND_OR, _OR_AND = 0x6A, 0xEA, 0xA8  # lop3's tables for (a & b) ^ c, (a & b) | c and (a | b) & c.


@dataclasses.dataclass(frozen=True)
class CodeLoad:
    """Its results are exactly `(code + excess) * unit`."""

    dtype: np.dtype
    wide: np.dtype
    row_bytes: int  # Of the panel, and of its swizzle.
    transposes: bool
    least_unit: float = 1  # That the caller can take. A small one saves instructions.

    @property
    def excess(self) -> float:
        """It is left for the caller, who may have a zero point to add to it."""
        if not self._is_integer or self._is_wider_than_mantissa or self._reads_rows:
            return 0
        return self._unit_steps - jnp.iinfo(self.dtype).min

    @property
    def unit(self) -> float:
        info, unit = jnp.finfo(self.wide), 1.0
        if self.dtype == jnp.float4_e2m1fn:
            unit = 2.0**info.minexp
        elif self._is_integer and self._bits == 4 and not self.transposes:
            unit = float(info.smallest_subnormal) * 2.0 ** (info.maxexp - 1)
        return unit if unit >= self.least_unit else 1

    @property
    def ptx(self) -> str:
        """The results are $0 to $15. Then come the panel's address, and the row and the column there."""
        plain = self._row_loads if self._reads_rows else self._plain_loads
        loads = self._transposing_loads() if self.transposes else plain()
        names = "g, t, w, first, second, at, pick, shift, x, y, a0, a1, b0, b1"
        return "\n".join([f"{{ .reg .b32 {names}; .reg .b16 half;", *self._own_place(), *loads, "}"])

    @property
    def _bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.dtype)

    @property
    def _is_integer(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.integer)

    @property
    def _reads_rows(self) -> bool:
        return self._is_integer and self.unit < 1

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
        """Of row x and column y, from the corner. The swizzle repeats every 8 rows, and trades pieces of 16 bytes."""
        to_bytes = 8 // self._bits - 1
        yield f"shr.u32 y, y, {to_bytes}; mad.lo.u32 x, x, {self.row_bytes}, y;"
        yield f"shr.u32 y, x, 3; lop3.b32 x, y, {self.row_bytes - 16}, x, {_AND_XOR};"
        # Up to here it is the same in every step.
        yield f"shr.u32 y, {_COLUMN}, {to_bytes}; xor.b32 x, x, y;"
        yield f"mad.lo.u32 y, {_ROW}, {self.row_bytes}, {_PANEL}; add.u32 {name}, x, y;"

    def _plain_loads(self) -> Iterator[str]:
        yield "mad.lo.u32 x, w, 16, g; mul.lo.u32 y, t, 2;"
        yield from self._address("first")
        for strip, lower in itertools.product(range(PANEL // STRIP), range(2)):
            piece, byte = divmod(strip * self._bits, 16)
            place, result = f"[at + {byte + 8 * lower * self.row_bytes}]", f"${2 * strip + lower}"
            yield f"xor.b32 at, first, {16 * piece};"
            if self.dtype == jnp.float4_e2m1fn and self.wide == jnp.bfloat16:
                yield f"ld.shared.s8 x, {place};"
                yield from self._float4_byte_to_bfloat16(result)
                continue
            yield f"ld.shared.u{2 * self._bits} x, {place};"
            if self._bits == 4:
                yield "mul.lo.u32 x, x, 0x1001;"
            elif self.dtype == jnp.int8:
                yield "prmt.b32 x, x, x, 0x1100;"
            yield from self._to_floats(result)

    def _row_loads(self) -> Iterator[str]:
        """Four threads read the same 32 codes at once, and each picks its bytes.

        Both halves get a whole byte and keep one code where it is, as a subnormal number. Those count in even steps
        to past the mantissa's end.
        """
        lowest, step = jnp.iinfo(self.dtype).min, float(jnp.finfo(self.wide).smallest_subnormal)
        factors = self._bits_of(self.unit / step) | self._bits_of(self.unit / step / 16) << 16
        yield "mad.lo.u32 x, w, 16, g; mov.b32 y, 0; mul.lo.u32 pick, t, 0x1111;"
        yield from self._address("first")
        # The address's top bit is 0. ptxas would move a constant that it knew into a register before every use.
        yield f"shr.u32 x, {_PANEL}, 31; add.u32 second, x, {hex(factors)};"
        yield f"mov.b32 y, {_twice(self._bits_of(lowest * self.unit))};"
        for piece, lower in itertools.product(range(2), range(2)):
            yield f"xor.b32 at, first, {16 * piece};"
            yield f"ld.shared.v4.u32 {{a0, a1, b0, b1}}, [at + {8 * lower * self.row_bytes}];"
            for strip, word in enumerate(("a0", "a1", "b0", "b1"), 4 * piece):
                yield f"prmt.b32 x, {word}, {word}, pick;"
                yield f"lop3.b32 x, x, 0xf0000f, {hex(-lowest * 0x100001)}, {_AND_XOR};"
                yield f"fma.rn.{self._pair} ${2 * strip + lower}, x, second, y;"

    def _float4_byte_to_bfloat16(self, result: str) -> Iterator[str]:
        """Like `_to_floats`, from a sign-extended byte, in two instructions fewer.

        One product moves both codes' three bits, and leaves the second's sign on top. Adding 2**14 stops a negative
        byte's borrow short of the first's sign, which comes from the byte without its extension.
        """
        yield f"mad.lo.u32 y, x, {1 << 18 | 1 << 6}, {1 << 14}; dp2a.lo.u32.u32 x, {1 << 12}, x, 0;"
        yield f"lop3.b32 x, y, x, 0x81c081c0, {_OR_AND};"
        yield from self._without_bias(result)

    def _transposing_loads(self) -> Iterator[str]:
        """A pair's codes are in two rows. Of 4-bit ones a thread reads all 16 of its warp's, and picks two."""
        for name, row in (("first", 0), ("second", 1)):
            yield f"mad.lo.u32 x, t, 2, {row}; mul.lo.u32 y, w, 16;"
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
        if self.dtype == jnp.float8_e4m3fn:
            yield f"cvt.u16.u32 half, x; cvt.rn.f16x2.e4m3x2 {result}, half;"
        elif self.dtype == jnp.float4_e2m1fn:
            # Its three bits become the exponent's last two and the mantissa's first. Then only the bias differs.
            place = jnp.finfo(self.wide).nmant - 1
            yield f"shl.b32 y, x, 12; and.b32 y, y, {_twice(0x8000)}; shl.b32 x, x, {place};"
            yield f"lop3.b32 x, x, {_twice(7 << place)}, y, {_AND_OR};"
            yield from self._without_bias(result)
        elif self._is_wider_than_mantissa:  # (128 + the low bits) - (128, or with the sign bit 256)
            base = _twice(self._bits_of(self._unit_steps))
            yield f"lop3.b32 y, x, {_twice(0x80)}, {base}, {_AND_OR};"
            yield f"lop3.b32 x, x, {_twice(0x7F)}, {base}, {_AND_OR}; sub.rn.{self._pair} {result}, x, y;"
        else:  # The excess of a signed code flips its sign bit.
            mask, excess = _twice((1 << self._bits) - 1), _twice(self._bits_of(self.excess))
            yield f"lop3.b32 {result}, x, {mask}, {excess}, {_AND_XOR};"

    def _without_bias(self, result: str) -> Iterator[str]:
        if self.unit < 1:
            yield f"mov.b32 {result}, x;"
            return
        factor = self._bits_of(2.0 ** -jnp.finfo(self.wide).minexp)
        yield f"mov.b32 y, {_twice(factor)}; mul.rn.{self._pair} {result}, x, y;"

    @property
    def _pair(self) -> str:
        return "bf16x2" if self.wide == jnp.bfloat16 else "f16x2"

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
