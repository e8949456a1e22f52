"""Element types, under the names that torch gives them."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BeforeValidator

from pytest_energybench.errors import suggestion

# torch's name: (bytes, the name in a safetensors header)
_DTYPES = {
    "float64": (8, "F64"),
    "float32": (4, "F32"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e4m3fnuz": (1, "F8_E4M3FNUZ"),
    "float8_e5m2fnuz": (1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (1, "F8_E8M0"),
    "float4_e2m1fn_x2": (1, "F4"),
    "complex128": (16, None),
    "complex64": (8, "C64"),
    "complex32": (4, None),
    "int64": (8, "I64"),
    "int32": (4, "I32"),
    "int16": (2, "I16"),
    "int8": (1, "I8"),
    "uint64": (8, "U64"),
    "uint32": (4, "U32"),
    "uint16": (2, "U16"),
    "uint8": (1, "U8"),
    "bool": (1, "BOOL"),
}
# Those that torch stores, and cannot compute with: the bytes of each.
_OPAQUE_BYTES = {
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in range(1, 8)},
    **dict.fromkeys(("bits1x8", "bits2x4", "bits4x2", "bits8", "qint8", "quint8", "quint4x2", "quint2x4"), 1),
    "bits16": 2,
    "qint32": 4,
    "float4_e2m1fn_x2": 1,
}
_ALIASES = {
    "float8_e8m0": "float8_e8m0fnu",
    "double": "float64",
    "float": "float32",
    "cdouble": "complex128",
    "cfloat": "complex64",
    "chalf": "complex32",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "bit": "uint1",
    "float8_e4m3": "float8_e4m3fn",
    "float4_e2m1": "float4_e2m1fn_x2",
    "fp64": "float64",
    "fp32": "float32",
    "fp16": "float16",
    "half": "float16",
    "bf16": "bfloat16",
}
BYTES = {name: size for name, (size, _) in _DTYPES.items()} | _OPAQUE_BYTES
OPAQUE = frozenset(_OPAQUE_BYTES)
FROM_SAFETENSORS = {code: name for name, (_, code) in _DTYPES.items() if code}


def canonical(written: Any) -> str:
    name = str(written).strip().lower().removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name not in BYTES:
        raise ValueError(f"unknown dtype {written!r:.60}. {suggestion(name, BYTES)}")
    return name


DType = Annotated[str, BeforeValidator(canonical)]
