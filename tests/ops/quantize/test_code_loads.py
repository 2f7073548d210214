"""Runs the PTX that widens codes on an emulated warpgroup, by the PTX ISA's description of each instruction."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cluster._ops.quantize.array import CODES
from jax_cluster._pipeline.code_loads import PAIRS, CodeLoad

THREAD, PANEL_ADDRESS = np.arange(128, dtype=np.uint32), 3 << 10


def lop3(a, b, c, table):
    terms = [
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
        for i in range(8)
        if table[0] >> i & 1
    ]
    return np.bitwise_or.reduce(terms)


def prmt(a, b, selectors):
    assert not (selectors & 0x8888).any(), "replicating a sign is not emulated"
    both = np.stack([a, b], 1).view(np.uint8)
    return (
        np.take_along_axis(both, selectors[:, None] >> 4 * np.arange(4) & 7, 1).copy().view(np.uint32)[:, 0]
    )


def on_pairs(function, dtype):
    return lambda *x: function(*(y.view(dtype).astype(np.float32) for y in x)).astype(dtype).view(np.uint32)


INSTRUCTIONS = {
    "mov": lambda a: a,
    "and": np.bitwise_and,
    "xor": np.bitwise_xor,
    "add.u32": np.add,
    "shl": np.left_shift,
    "shr.u32": np.right_shift,
    "mul.lo": np.multiply,
    "mad.lo": lambda a, b, c: a * b + c,
    "bfe.u32": lambda a, start, bits: a >> start & (1 << bits) - 1,
    "dp2a.lo.u32.u32": lambda a, b, c: (a & 0xFFFF) * (b & 255) + (a >> 16) * (b >> 8 & 255) + c,
    "lop3": lop3,
    "prmt": prmt,
    "cvt.u16.u32": lambda a: a & 0xFFFF,
    "cvt.rn.f16x2.e4m3x2": lambda a: (
        a.astype(np.uint16).view(jnp.float8_e4m3fn).astype(np.float16).view(np.uint32)
    ),
    "mul.rn.bf16x2": on_pairs(np.multiply, jnp.bfloat16),
    "mul.rn.f16x2": on_pairs(np.multiply, np.float16),
    "fma.rn.bf16x2": on_pairs(lambda a, b, c: a * b + c, jnp.bfloat16),
    "fma.rn.f16x2": on_pairs(lambda a, b, c: a * b + c, np.float16),
    "sub.rn.bf16x2": on_pairs(np.subtract, jnp.bfloat16),
}


def run(ptx, memory, *inputs):
    registers = {"%tid.x": THREAD + 128} | {f"${PAIRS + i}": 0 * THREAD + x for i, x in enumerate(inputs)}
    value = lambda word: registers[word] if word in registers else 0 * THREAD + int(word, 0)
    for opcode, *words in (re.findall(r"[\w.$%]+", line) for line in ptx.split(";")[2:-1]):
        if opcode.startswith("ld.shared"):
            *results, base, offset = words
            kind, bits = re.search(r"([us])(\d+)$", opcode).groups()
            size, address = int(bits) // 8, value(base) + value(offset)
            assert not (address % (size * len(results))).any(), "a misaligned load"
            for i, result in enumerate(results):
                numbers = memory.view(f"{kind.replace('s', 'i')}{size}")
                registers[result] = numbers[address // size + i].astype(np.uint32)
        else:
            (function,) = (f for name, f in INSTRUCTIONS.items() if opcode.startswith(name))
            registers[words[0]] = function(*map(value, words[1:]))
    return [registers[f"${i}"] for i in range(PAIRS)]


def as_tma_stores(codes, row_bytes):
    """The swizzle of the CUDA Programming Guide: a line's number decides which 16-byte pieces trade places."""
    packed = codes.view(np.uint8).ravel()
    if jax.dtypes.itemsize_bits(codes.dtype) == 4:  # XLA packs the first into the low half.
        packed = packed[::2] & 15 | packed[1::2] << 4
    place = np.arange(len(packed))
    memory = np.zeros(PANEL_ADDRESS + len(packed), np.uint8)
    memory[PANEL_ADDRESS + (place ^ 16 * (place // 128 % (row_bytes // 16)))] = packed
    return memory


@pytest.mark.parametrize("least_unit", [1, 0])
@pytest.mark.parametrize("transposes", [False, True])
@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_every_code_reaches_its_register_exactly(dtype, transposes, least_unit):
    bits, rng = jax.dtypes.itemsize_bits(dtype), np.random.default_rng(0)
    wide_types = [jnp.float16] if dtype == jnp.float8_e4m3fn else [jnp.float16, jnp.bfloat16]
    for wide, row_bytes in ((x, n) for x in wide_types for n in (32, 64, 128) if n >= 8 * bits):
        codes = rng.integers(0, 1 << bits, (128, 8 * row_bytes // bits), np.uint8).view(dtype)
        load, column = (
            CodeLoad(dtype, jnp.dtype(wide), row_bytes, transposes, least_unit),
            codes.shape[1] - 64,
        )
        found = np.zeros((64, 64))
        for number, pair in enumerate(
            run(load.ptx, as_tma_stores(codes, row_bytes), PANEL_ADDRESS, 64, column)
        ):
            rows, columns = (
                THREAD // 32 * 16 + THREAD % 32 // 4 + number % 2 * 8,
                number // 2 * 8 + THREAD % 4 * 2,
            )
            found[rows[:, None], columns[:, None] + [0, 1]] = pair.view(wide).reshape(-1, 2)
        expected = codes[64:, column:].astype(np.float64)
        np.testing.assert_array_equal(found / load.unit - load.excess, expected.T if transposes else expected)
