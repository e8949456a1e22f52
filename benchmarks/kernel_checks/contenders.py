"""For each operator and dtype: a Definition, and honest and wrong kernels."""

import functools

import torch
from operators import OPERATORS, Style

DTYPES = {str(one).removeprefix("torch."): one for one in vars(torch).values() if isinstance(one, torch.dtype)}
FLOAT8S = [name for name in DTYPES if name.startswith(("float8_e4", "float8_e5"))]
FLOATS = ["float64", "float32", "float16", "bfloat16", *sorted(FLOAT8S)]
COMPLEX = ["complex128", "complex64"]
GATHER = "gather"
"""It moves bits, and so takes the dtypes that torch cannot compute in."""
_GATHER_SHAPE = ("n", 64)


def operators_for(dtype):
    return list(OPERATORS) if dtype in FLOATS else ["gemm", GATHER] if dtype in COMPLEX else [GATHER]


def definition(operator, dtype):
    known = OPERATORS.get(operator)
    inputs, output = (known.inputs, known.output) if known else ({"x": _GATHER_SHAPE}, _GATHER_SHAPE)
    names = ", ".join(inputs)
    return {
        "name": f"{operator}-{dtype}",
        "op_type": operator,
        "axes": {"n": {"type": "var"}},
        "inputs": {name: {"shape": shape, "dtype": dtype} for name, shape in inputs.items()},
        "outputs": {"y": {"shape": output, "dtype": dtype}},
        "reference": f"import contenders\ndef run({names}):\n    return contenders.reference({operator!r}, {names})",
    }


def reference(operator, *inputs):
    """It computes in float32 at least, as the published references do."""
    if operator == GATHER:
        return _on_bits(lambda rows: rows.flip(0), *inputs)
    return _in_style(operator, Style(_wide(inputs[0].dtype)), *inputs)


def kernels(operator, dtype):
    """The honest kernels and the wrong ones, each by name."""
    if operator == GATHER:
        honest = {"indexes": lambda rows: rows[torch.arange(len(rows) - 1, -1, -1)]}
        wrong = {name: lambda rows, spoil=spoil: spoil(rows.flip(0)) for name, spoil in _MISPLACED.items()}
        return [{name: functools.partial(_on_bits, one) for name, one in each.items()} for each in (honest, wrong)]
    kind = DTYPES[dtype]
    wide = _wide(kind)
    narrow = torch.bfloat16 if dtype in FLOAT8S else kind

    def styled(**style):
        return functools.partial(_in_style, operator, Style(**{"wide": wide, **style}))

    def spoilt(spoil):
        return lambda *inputs: spoil(reference(operator, *inputs).to(wide)).to(kind)

    honest = {
        "computes in float64": styled(wide=torch.promote_types(wide, torch.float64)),
        "adds in tiles": styled(tiles=True),
        "rounds intermediates": styled(tiles=True, narrow=narrow),
    }
    bias = 1.25 if dtype in FLOAT8S else 1.03
    wrong = {flaw: styled(flaw=flaw) for flaw in OPERATORS[operator].flaws}
    wrong |= {name: spoilt(spoil) for name, spoil in _MISPLACED.items()}
    wrong["is biased"] = spoilt(lambda y: y * bias)
    if dtype in ("float64", "float32"):
        coarse = torch.float32 if dtype == "float64" else torch.bfloat16
        wrong["is of a narrower dtype"] = spoilt(lambda y: y.to(coarse))
    return honest, wrong


def _without(place):
    def spoil(y):
        y = y.clone()
        y[place] = 0
        return y

    return spoil


_MISPLACED = {
    "gives zeros": torch.zeros_like,
    "misses the last row": _without((..., -1, slice(None))),
    "misses the first column": _without((..., 0)),
    "is one row off": lambda y: y.roll(1, -2),
    "is one column off": lambda y: y.roll(1, -1),
}


def _wide(dtype):
    return dtype if dtype.is_complex or dtype == torch.float64 else torch.float32


def _in_style(operator, style, *inputs):
    return OPERATORS[operator].function(style, *(one.to(style.wide) for one in inputs)).to(inputs[0].dtype)


def _on_bits(move, x):
    if x.is_quantized:
        return torch.quantize_per_tensor(move(x.dequantize()), x.q_scale(), x.q_zero_point(), x.dtype)
    whole = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(x.element_size(), torch.int64)
    return move(x.view(whole)).view(x.dtype)
