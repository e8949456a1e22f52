"""What a tensor file holds, from its header alone."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO

from pytest_energybench.errors import InputError, first_line, suggestion
from pytest_energybench.formats import dtypes
from pytest_energybench.formats.text import LFS_POINTER
from pytest_energybench.kernels.formats.definition import TensorSpec

RAW = "raw"
"""How numpy stores a dtype that it lacks, such as bfloat16: as bytes of the right width."""


@dataclasses.dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: str
    element_bytes: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.element_bytes

    def mismatch(self, spec: TensorSpec, axes: dict[str, int]) -> str | None:
        shape = spec.shape_for(axes)
        if self.shape != shape and not (not shape and self.shape == (1,)):
            named = ", ".join(spec.shape or ())
            return f"has the shape {list(self.shape)}, but the Definition's [{named}] is {list(shape)} for this entry"
        fits = self.element_bytes == dtypes.BYTES[spec.dtype] if self.dtype == RAW else self.dtype == spec.dtype
        if not fits and (shape or spec.dtype_is_stated):
            default = "" if spec.dtype_is_stated else ", the default where it names none"
            return f"has the dtype {self.dtype}, but the Definition has {spec.dtype}{default}"
        return None


@contextlib.contextmanager
def reading(path: Path | str, file_format: str) -> Iterator[None]:
    """Turns whatever a reader raises for a damaged file into a message."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER.encode():
                problem = "this is a Git LFS pointer, not the tensor file itself. Run `git lfs pull`."
                raise InputError(path, None, problem) from None
        cause = first_line(error)
        problem = f"cannot be read as {file_format}: {cause}. Check the entry's `format`, or restore the file."
        raise InputError(path, None, problem) from None


def read_headers(path: Path | str, file_format: str) -> dict[str | None, Header]:
    """The headers of a file's tensors by key, which is None for a lone array.

    Empty for pytorch_pt, which has no header.
    """
    if file_format == "pytorch_pt":
        return {}
    with reading(path, file_format):
        if file_format == "safetensors":
            return _safetensors_headers(path)
        with open(path, "rb") as file:
            if file.read(2) != b"PK":
                file.seek(0)
                return {None: _numpy_header(file, path)}
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy"): _numpy_header(archive.open(name), path) for name in archive.namelist()}


def choose_key(keys: Collection[str | None], tensor_key: str | None, input_name: str, path: Path | str) -> str | None:
    """The named tensor; else the only one, or the one named as the input."""
    if None in keys or (tensor_key is None and len(keys) == 1):
        return next(iter(keys))
    wanted = input_name if tensor_key is None else tensor_key
    if wanted not in keys:
        hint = suggestion(wanted, map(str, keys)) if keys else "The file is empty."
        raise InputError(path, None, f"there is no tensor {wanted!r}. Set `tensor_key`. {hint}")
    return wanted


def _safetensors_headers(path: Path | str) -> dict[str | None, Header]:
    from safetensors import safe_open

    headers: dict[str | None, Header] = {}
    with safe_open(path, framework="numpy") as file:
        for key in file.keys():  # noqa: SIM118 (it is no mapping)
            part = file.get_slice(key)
            shape, code = tuple(part.get_shape()), part.get_dtype()
            dtype = dtypes.FROM_SAFETENSORS.get(code, code)
            packed = (*shape[:-1], shape[-1] // 2) if code == "F4" else shape  # torch counts pairs
            headers[key] = Header(packed, dtype, dtypes.BYTES.get(dtype, 1))
    return headers


def _numpy_header(file: IO[bytes], path: Path | str) -> Header:
    from numpy.lib import format as npy

    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    if dtype.hasobject:
        raise InputError(path, None, "it holds pickled Python objects, which are never loaded. Save a numeric array.")
    return Header(shape, RAW if dtype.kind == "V" else dtype.name, dtype.itemsize)
