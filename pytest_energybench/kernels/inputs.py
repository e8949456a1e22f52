"""An entry's inputs: loaded or drawn from a seed, held to the Definition, and drawn again to catch stale answers."""

from __future__ import annotations

import hashlib
import math
import pickle
import random
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors import safe_open

from pytest_energybench.errors import EnergybenchError, InputError, SkipError
from pytest_energybench.formats.text import LFS_POINTER
from pytest_energybench.kernels import perturbing, tensors
from pytest_energybench.kernels.formats.cases import Case
from pytest_energybench.kernels.formats.definition import Definition, TensorSpec
from pytest_energybench.kernels.formats.expressions import ExpressionError, parse
from pytest_energybench.kernels.formats.tensor_files import RAW, Header, choose_key, read_headers, reading
from pytest_energybench.kernels.formats.workloads import Descriptor
from pytest_energybench.kernels.tensors import Values
from pytest_energybench.system.torch_state import TorchState

_INTEGER_RANGES = {"bool": (0, 2), "int8": (-128, 128), "uint8": (0, 256)}
_WIDE_INTEGERS = 1024
_FLOAT8_LIMIT = 2.0

_NORM = r"(.*norm\d*)_"
_BINARY_MASKS = r"(x|text|aspect_ratio|drop|attention)_mask"
_BINARY_WORDS = r"binary|\{0, 1\}|0 or 1|1\.0 for valid|0\.0 for masked"
_DECAY_RANGES = {"A": (-1.0, -0.001), "A_log": (-5.0, -1.0), "A_cumsum": (-0.1, 0.0), "g": (-5.0, 0.0)}
_LEAST_POSITIVE = 0.1


class Inputs:
    """Loads or draws the inputs of one entry, with torch set as in `state`.

    `custom` is the Definition's own maker of inputs, if it has one.
    """

    def __init__(
        self,
        case: Case,
        files: Mapping[str, Path],
        device: torch.device,
        state: TorchState,
        custom: Callable[..., Any] | None = None,
    ) -> None:
        self._case, self._files, self._device, self._custom = case, files, device, custom
        self._definition = case.workload.definition
        self._descriptors, self._state = case.entry.inputs, state
        self.warnings: list[str] = []

    def needed_bytes(self) -> int:
        """The bytes of one copy of the inputs and outputs."""
        if self._definition:
            return self._definition.bytes_for(self._case.axes)
        return sum(_loaded_bytes(path, self._descriptors[name], name) for name, path in self._files.items())

    def load(self) -> Values:
        """Load or draw the inputs, in the Definition's order. An input that the entry leaves out is absent."""
        values = self._made_by_custom(salt="")
        for name, descriptor in self._descriptors.items():
            if descriptor.path:
                values[name] = self._from_file(name)
            elif descriptor.format == "scalar":
                values[name] = self._scalar(name)
            elif descriptor.format == "literal":
                values[name] = _literal(descriptor.value)
            elif descriptor.format == "random":
                values[name] = self.drawn(name)
        values |= {name: self._laid_out(name, tensor) for name, tensor in tensors.tensors_in(values).items()}
        if broken := self.broken_constraint(values):
            raise self._case.listed.error(f"{broken}. Correct the axes or the tensors.", "inputs")
        return {
            name: values[name] for name in (self._definition.inputs if self._definition else values) if name in values
        }

    def perturbed(self, values: Values, names: Collection[str], salt: str) -> Values:
        """`values`, with new values that are as valid in the tensors among `names`."""
        old = {name: tensor for name, tensor in tensors.tensors_in(values).items() if name in names}
        custom = {name for name, descriptor in self._descriptors.items() if descriptor.format == "custom"}
        remade = self._made_by_custom(salt) if custom & tensors.tensors_in(values).keys() <= old.keys() else {}
        new: Values = {}
        for name, tensor in old.items():
            if self._descriptors[name].format == "random":
                new[name] = self.drawn(name, salt)
            elif name in remade and not tensors.identical(remade[name], tensor):
                new[name] = remade[name]
        rest = {name: tensor for name, tensor in old.items() if name not in new}
        new = {name: perturbing.like(old[name], tensor) for name, tensor in new.items()}
        new |= perturbing.perturbed(rest, salt, others_change=bool(new))
        return values if self.broken_constraint({**values, **new}) else {**values, **new}

    def fingerprint(self, values: Values) -> str:
        parts: list[object] = [sorted(self._case.axes.items())]
        for name, value in sorted(values.items()):
            if not isinstance(value, torch.Tensor):
                parts.append((name, value))
            elif self._descriptors[name].format == "random":
                parts.append((name, list(value.shape), str(value.dtype), self._descriptors[name].seed))
            else:
                parts.append((name, tensors.digest(value)))
            # Only where they are not the usual, so that stored fingerprints stay valid.
            if isinstance(value, torch.Tensor) and not value.is_contiguous():
                parts.append(value.stride())
            if self._definition and self._descriptors[name].format == "random":
                parts += filter(None, [_named_distribution(self._definition, name, self._case.axes)])
        return hashlib.sha256(ascii(parts).encode()).hexdigest()

    def _laid_out(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor, with the strides that the entry or else the Definition gives, if either does."""
        declared = self._definition.inputs[name].strides_for(self._case.axes) if self._definition else ()
        strides = self._descriptors[name].strides or declared
        if strides and len(strides) != tensor.dim():
            problem = f"`strides` has {len(strides)} numbers for {tensor.dim()} dimensions. Correct it."
            raise self._case.listed.error(problem, "inputs", name)
        return tensors.copy_of(tensor, strides) if strides else tensor

    def _from_file(self, name: str) -> Any:
        dtype = torch_dtype(self._definition.inputs[name]) if self._definition else None
        path, descriptor = self._files[name], self._descriptors[name]
        if header := header_of(path, descriptor, name):  # first, in case it is far larger than it should be
            self._hold_to_definition(name, header, str(path))
        return self._conformed(name, load(path, descriptor, name, dtype), str(path))

    def _hold_to_definition(self, name: str, header: Header, origin: str) -> None:
        if self._definition and (mismatch := header.mismatch(self._definition.inputs[name], self._case.axes)):
            raise self._case.listed.error(f"{origin} {mismatch}. Correct one of the two.", "inputs", name)

    def _conformed(self, name: str, tensor: torch.Tensor, origin: str) -> Any:
        if self._definition:
            spec = self._definition.inputs[name]
            header = tensors.as_header(tensor)
            is_unchecked = self._definition.is_sol and self._descriptors[name].format == "custom"
            if is_unchecked and (mismatch := header.mismatch(spec, self._case.axes)):
                self.warnings.append(f"for {name!r}, {origin} {mismatch}. It is used as it is.")
                return tensors.copy_of(tensor, device=self._device)
            self._hold_to_definition(name, header, origin)
            if self._definition.is_python_scalar(spec):
                return tensor.item()
            tensor = tensor if spec.shape else tensor.reshape(())
        return tensors.copy_of(tensor, device=self._device)

    def _scalar(self, name: str) -> Any:
        value: Any = self._descriptors[name].value
        if not self._definition:
            return value
        spec = self._definition.inputs[name]
        if not self._definition.is_python_scalar(spec) and not self._definition.is_sol:
            with self._state.applied():
                return torch.tensor(value, device=self._device).to(torch_dtype(spec))
        if not spec.dtype_is_stated:
            return value
        return bool(value) if spec.dtype == "bool" else int(value) if "int" in spec.dtype else float(value)

    def drawn(self, name: str, salt: str = "") -> Any:
        if not self._definition:
            raise SkipError(
                f"the input {name!r} is random, and there is no Definition named {self._case.workload.name!r} "
                "to give its shape. Put one in this file's folder or a folder above."
            )
        with self._state.applied():
            return draw(self._definition, name, self._case.axes, self._generator(name, salt))

    def _generator(self, name: str, salt: str) -> torch.Generator:
        seed = self._descriptors[name].seed if name in self._descriptors else 0
        return torch.Generator(self._device).manual_seed(perturbing.seed_of(name, seed, salt))

    def _made_by_custom(self, salt: str) -> Values:
        wanted = {name: one for name, one in self._descriptors.items() if one.format == "custom"}
        if not wanted or not self._custom:
            return {}
        scalars = {name: one.value for name, one in self._descriptors.items() if one.format == "scalar"}
        seed = perturbing.seed_of(sorted((name, one.seed) for name, one in wanted.items()), salt)
        state = random.getstate()
        with self._state.applied(), tensors.forked_rng(self._device):
            torch.manual_seed(seed)
            random.seed(seed)
            try:
                made = self._custom({**self._case.axes, **scalars}, self._device)
            finally:
                random.setstate(state)
        origin = f"what `{self._custom.__name__}` made"
        for name in wanted:
            if not isinstance(made, Mapping) or name not in made:
                raise self._case.listed.error(f"{origin} is no dict with the key {name!r}. Correct it.", "inputs", name)
        values = {name: made[name] for name in wanted}
        return values | {name: self._conformed(name, one, origin) for name, one in tensors.tensors_in(values).items()}

    def broken_constraint(self, values: Values) -> str | None:
        try:
            return self._definition.broken_constraint({**self._case.axes, **values}) if self._definition else None
        except ExpressionError as error:
            raise EnergybenchError(f"{self._case.workload.definition_path}: the constraint {error}") from None


def torch_dtype(spec: TensorSpec) -> torch.dtype:
    if not isinstance(dtype := getattr(torch, spec.dtype, None), torch.dtype):
        raise SkipError(f"torch {torch.__version__} has no dtype {spec.dtype}. Upgrade it.")
    return dtype


def draw(definition: Definition, name: str, axes: Mapping[str, int], generator: torch.Generator) -> Any:
    """Random values for one input, distributed as FlashInfer-Bench's are, so that power is comparable."""
    spec = definition.inputs[name]
    shape, dtype = spec.shape_for(axes), torch_dtype(spec)
    where: dict[str, Any] = {"generator": generator, "device": generator.device}
    if tensors.is_quantised(dtype):
        return tensors.quantised(torch.randn(shape, **where), dtype)
    if tensors.is_opaque(dtype):
        if definition.is_sol and shape and spec.dtype == "float4_e2m1fn_x2":  # its shapes count values, not pairs
            shape = (*shape[:-1], shape[-1] // 2)
        whole = (*shape[:-1], shape[-1] * dtype.itemsize) if shape else (dtype.itemsize,)
        return torch.randint(0, _byte_values(spec.dtype), whole, dtype=torch.uint8, **where).view(dtype).view(shape)
    if kind := _named_distribution(definition, name, axes):
        return _draw_by_name(kind, name, shape, dtype, generator)
    if dtype.is_complex:
        tensor = torch.randn(shape, dtype=dtype, **where)
    elif (total := offsets_total(definition, name)) and len(shape) == 1 and not dtype.is_floating_point:
        tensor = torch.randint(0, axes[total] + 1, shape, **where).sort().values.to(dtype)
        tensor[:1], tensor[-1:] = 0, axes[total]
    elif not dtype.is_floating_point:
        low, high = _INTEGER_RANGES.get(spec.dtype, (-_WIDE_INTEGERS if dtype.is_signed else 0, _WIDE_INTEGERS))
        tensor = torch.randint(low, high, shape, dtype=dtype, **where)
    elif name == "probs" and shape:
        tensor = torch.randn(shape, **where).softmax(-1).to(dtype)
    elif spec.dtype == "float8_e8m0fnu":  # scales, which are powers of two
        tensor = torch.randn(shape, **where).round_().exp2_().to(dtype)
    elif dtype.itemsize == 1:
        tensor = torch.randn(shape, dtype=torch.float16, **where).clamp_(-_FLOAT8_LIMIT, _FLOAT8_LIMIT).to(dtype)
    else:
        tensor = torch.randn(shape, dtype=dtype, **where)
    if not definition.is_python_scalar(spec):
        return tensor
    return tensor.item() if dtype == torch.bool else abs(tensor.item())  # a scale, an epsilon or a count


def _named_distribution(definition: Definition, name: str, axes: Mapping[str, int]) -> str | None:
    spec = definition.inputs[name]
    return distribution(name, spec, spec.shape_for(axes)) if definition.is_sol else None


def _byte_values(dtype: str) -> int:
    """How many values each byte of an opaque dtype can take. An int4 has a byte to itself."""
    return 1 << (int(dtype[-1]) if re.fullmatch(r"u?int\d", dtype) else 8)


def _literal(value: Any) -> Any:
    """A literal as the function takes it: a list as a tuple, and {"dtype": "float16"} as that dtype."""
    if isinstance(value, dict) and list(value) == ["dtype"]:
        return getattr(torch, str(value["dtype"]), value)
    return tuple(map(_literal, value)) if isinstance(value, list) else value


def offsets_total(definition: Definition, name: str) -> str | None:
    """The axis in a constraint `axis == name[-1].item()`, which marks the input as offsets into that axis."""
    last = re.compile(rf"{re.escape(name)}\[-1\](\.item\(\))?")
    pairs = (pair for constraint in definition.constraints for pair in parse(constraint).equated())
    return next((axis for axis, other in pairs if axis in definition.axes and last.fullmatch(other.text)), None)


def header_of(path: Path, descriptor: Descriptor, name: str) -> Header | None:
    headers = read_headers(path, descriptor.format)
    return headers[choose_key(headers, descriptor.tensor_key, name, path)] if headers else None


def _loaded_bytes(path: Path, descriptor: Descriptor, name: str) -> int:
    """What the tensor will take once it is loaded, which a compressed file's size does not tell."""
    return header.bytes if (header := header_of(path, descriptor, name)) else path.stat().st_size


def load(path: Path, descriptor: Descriptor, name: str, raw_dtype: torch.dtype | None) -> torch.Tensor:
    """Load a tensor onto the CPU. `raw_dtype` is how to read numpy's bytes of a dtype that it lacks."""
    with reading(path, descriptor.format):
        if descriptor.format == "pytorch_pt":
            return _from_pt(path, descriptor, name)
        headers = read_headers(path, descriptor.format)
        key = choose_key(headers, descriptor.tensor_key, name, path)
        if descriptor.format == "safetensors":
            with safe_open(path, framework="pt") as file:
                tensor: torch.Tensor = file.get_tensor(key)
            return tensor
        with path.open("rb") as file:
            loaded = numpy.load(file, allow_pickle=False)
            array = loaded if key is None else loaded[key]
        if headers[key].dtype == RAW and raw_dtype and raw_dtype.itemsize == array.itemsize:
            return torch.from_numpy(array.view(f"i{array.itemsize}")).view(raw_dtype)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))


def _from_pt(path: Path, descriptor: Descriptor, name: str) -> torch.Tensor:
    with path.open("rb") as file:
        if not file.read(len(LFS_POINTER)).startswith((b"PK", b"\x80")):
            raise ValueError("it is not what torch.save writes")
        file.seek(0)
        try:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            problem = "it holds pickled objects besides tensors, which could run code and are never loaded."
            raise InputError(path, None, f"{problem} Save only tensors, or use safetensors.") from None
    if isinstance(loaded, Mapping):
        by_key: dict[str | None, object] = {str(key): value for key, value in loaded.items()}
        loaded = by_key[choose_key(by_key, descriptor.tensor_key, name, path)]
    if isinstance(loaded, int | float):
        return torch.tensor(loaded)
    if not isinstance(loaded, torch.Tensor):
        raise InputError(path, None, f"it holds a {type(loaded).__name__}. Save a tensor, or a dict of tensors.")
    return loaded.detach()


def distribution(name: str, spec: TensorSpec, shape: Sequence[int]) -> str | None:
    """The kind of values that the name and the description ask for. None for plain normal ones.

    SOL-ExecBench's tolerances were set on inputs that take their distribution from their names. With plain normal
    weights a deep problem overflows, and a variance is negative.
    """
    if spec.shape is None or spec.dtype not in ("float16", "bfloat16", "float32", "float64"):
        return None

    def named(pattern: str) -> bool:
        return bool(re.fullmatch(pattern, name))

    def described(*patterns: str) -> bool:
        return all(re.search(pattern, str(spec.description or "").lower()) for pattern in patterns)

    is_square = len(shape) > 1 and shape[-1] == shape[-2]
    fits = {  # the first that fits wins
        "ones": named(_NORM + "weight"),
        "zeros": named(_NORM + "bias"),
        "causal mask": is_square and (named("(attention|causal)_mask") or described("attention mask", "causal")),
        "binary mask": named(_BINARY_MASKS) or (named(".*_mask") and described(_BINARY_WORDS)),
        "cosine": named("cos|cos_cached|rope_cos"),
        "sine": named("sin|sin_cached|rope_sin"),
        "positive": named(r"(.*_)?(r?std|var)\d*|variance\d*|.*_variance"),
        "decay": name in _DECAY_RANGES,
        "probabilities": named("(attn|attention|routing)_weights") or described("softmax", "output"),
        "weights": len(shape) > 1 and named(r"(weight|.*_(weights?|projs?|weight_matrix))\d*"),
    }
    return next((kind for kind, does_fit in fits.items() if does_fit), None)


def _draw_by_name(
    kind: str, name: str, shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator
) -> torch.Tensor:
    values = torch.empty(shape, dtype=dtype, device=generator.device)
    if kind in ("ones", "zeros"):
        return values.fill_(kind == "ones")
    if kind == "causal mask":
        return values.fill_(torch.finfo(dtype).min).triu_(1)
    if kind == "binary mask":
        return values.bernoulli_(0.5, generator=generator)
    if kind == "decay":
        values.uniform_(*_DECAY_RANGES[name], generator=generator)
        return values.cumsum(-1) if name == "A_cumsum" else values
    values.normal_(generator=generator)
    if kind in ("cosine", "sine"):
        values.clamp_(-math.pi, math.pi)
        return values.cos_() if kind == "cosine" else values.sin_()
    if kind == "positive":
        return values.abs_().add_(_LEAST_POSITIVE)
    return values.softmax(-1) if kind == "probabilities" else values.div_(math.sqrt(max(1, shape[-1])))
