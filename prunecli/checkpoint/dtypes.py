"""Element types. Tensors travel as unsigned integers of the same width, so none needs NumPy's support."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class FloatLayout:
    """A sign-and-magnitude format: with the sign cleared, integer order is magnitude order."""

    mantissa_bits: int
    exponent_bias: int
    first_nonfinite: int


@dataclass(frozen=True, eq=False)
class DType:
    name: str
    size: int
    safetensors_code: str | None = None
    torch_storage: str | None = None
    layout: FloatLayout | None = None

    @property
    def bits(self) -> str:
        """The NumPy type that carries the raw elements."""
        return "V16" if self.size == 16 else f"u{self.size}"

    @property
    def is_integer(self) -> bool:
        return "int" in self.name or self.name == "bool"


FLOAT64 = DType("float64", 8, "F64", "DoubleStorage", FloatLayout(52, 1023, 0x7FF << 52))
FLOAT32 = DType("float32", 4, "F32", "FloatStorage", FloatLayout(23, 127, 0xFF << 23))
BFLOAT16 = DType("bfloat16", 2, "BF16", "BFloat16Storage", FloatLayout(7, 127, 0x7F80))
UINT8 = DType("uint8", 1, "U8", "ByteStorage")

_ALL = (
    FLOAT64,
    FLOAT32,
    BFLOAT16,
    UINT8,
    DType("float16", 2, "F16", "HalfStorage", FloatLayout(10, 15, 0x7C00)),
    DType("float8_e4m3fn", 1, "F8_E4M3", None, FloatLayout(3, 7, 0x7F)),
    DType("float8_e5m2", 1, "F8_E5M2", None, FloatLayout(2, 15, 0x7C)),
    DType("float8_e4m3fnuz", 1, "F8_E4M3FNUZ"),
    DType("float8_e5m2fnuz", 1, "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 1, "F8_E8M0"),
    DType("float4_e2m1fn_x2", 1),
    DType("bool", 1, "BOOL", "BoolStorage"),
    DType("int8", 1, "I8", "CharStorage"),
    DType("int16", 2, "I16", "ShortStorage"),
    DType("int32", 4, "I32", "IntStorage"),
    DType("int64", 8, "I64", "LongStorage"),
    DType("uint16", 2, "U16"),
    DType("uint32", 4, "U32"),
    DType("uint64", 8, "U64"),
    DType("complex32", 4),
    DType("complex64", 8, "C64", "ComplexFloatStorage"),
    DType("complex128", 16, None, "ComplexDoubleStorage"),
    DType("qint8", 1, None, "QInt8Storage"),
    DType("quint8", 1, None, "QUInt8Storage"),
    DType("qint32", 4, None, "QInt32Storage"),
    DType("quint4x2", 1, None, "QUInt4x2Storage"),
    DType("quint2x4", 1, None, "QUInt2x4Storage"),
)
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_SAFETENSORS_CODE = {dtype.safetensors_code: dtype for dtype in _ALL if dtype.safetensors_code}
BY_TORCH_STORAGE = {dtype.torch_storage: dtype for dtype in _ALL if dtype.torch_storage} | {"UntypedStorage": UINT8}


def magnitudes(bits: Array, dtype: DType) -> Array:
    """The elements without their signs, so that -0.0 is zero."""
    return bits & ((1 << (8 * dtype.size - 1)) - 1) if dtype.layout else bits


def widen(magnitude: Array, dtype: DType) -> Array:
    """Finite magnitudes as exact float32 numbers, or float64 ones for float64."""
    if dtype.layout is None:
        return magnitude.astype(np.float32)
    if dtype.size >= 4:
        return magnitude.view(f"f{dtype.size}")
    wide = magnitude.astype(np.uint32)
    wide <<= 23 - dtype.layout.mantissa_bits
    values = wide.view(np.float32)
    if dtype is not BFLOAT16:
        values *= np.float32(2.0 ** (127 - dtype.layout.exponent_bias))
    return values


def magnitude_sum(magnitude: Array, dtype: DType) -> float:
    """The sum of finite, contiguous magnitudes."""
    assert dtype.layout is not None
    flat = magnitude.reshape(-1)
    if dtype.size == 2 and flat.size % 2 == 0:
        # Two elements a word, each moved to where float32 has its fields: half the work of widening.
        pairs = flat.view(np.uint32)
        high, low = pairs & 0xFFFF0000, pairs << 16
        if shift := dtype.layout.mantissa_bits - 7:
            high >>= shift
            low >>= shift
        total = float(np.einsum("i->", high.view(np.float32))) + float(np.einsum("i->", low.view(np.float32)))
        total *= 2.0 ** (127 - dtype.layout.exponent_bias)
    else:
        total = float(np.einsum("i->", widen(flat, dtype)))
    return total if total < np.inf else float(widen(flat, dtype).sum(dtype=np.float64))


def to_float64(bits: Array, dtype: DType) -> Array:
    """The values of a float type of 16 bits or more."""
    if dtype is BFLOAT16:
        return np.asarray(bits.astype(np.uint32) << 16).view(np.float32).astype(np.float64)
    return bits.view(f"f{dtype.size}").astype(np.float64)


def from_float64(values: Array, dtype: DType) -> Array:
    """The inverse of `to_float64`, rounding to the nearest."""
    if dtype is BFLOAT16:
        wide = values.astype(np.float32).view(np.uint32)
        return np.asarray((wide + 0x7FFF + ((wide >> 16) & 1)) >> 16, dtype=np.uint16)
    return values.astype(f"f{dtype.size}").view(dtype.bits)
