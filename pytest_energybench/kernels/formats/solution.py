"""A kernel's source in a file: a Solution, or an Implementation as the first generation called it."""

from __future__ import annotations

import os
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from pytest_energybench.errors import InputError, suggestion
from pytest_energybench.formats.text import read_json, read_text
from pytest_energybench.formats.validation import Folded, place_in, validate, without_escapes
from pytest_energybench.kernels.formats.fields import Name, OpenModel


def _as_texts(value: object) -> list[str]:
    return [str(one) for one in (value if isinstance(value, list | dict) else [value])]


Texts = Annotated[list[str], BeforeValidator(_as_texts)]
"""A list of texts. One text stands for a list of one, and an object for its keys."""


def _inside_the_folder(written: str) -> str:
    path = PureWindowsPath(without_escapes(written))  # which takes both kinds of slash
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"{written!r} leads out of the solution's folder. Write a relative path with no `..`.")
    return path.as_posix()


class SourceFile(OpenModel):
    path: Annotated[Name, AfterValidator(_inside_the_folder)]
    content: str = ""
    """Left out, it is read from the file of that path beside the Solution."""


class CompileOptions(OpenModel):
    cflags: Texts = Field(default_factory=list)
    """For the C++ compiler."""
    cuda_cflags: Texts = Field(default_factory=lambda: ["-O3", "--use_fast_math"])
    """For nvcc. Left out, they are -O3 and --use_fast_math."""
    ld_flags: Texts = Field(default_factory=list)
    """For the linker."""


class BuildSpec(OpenModel):
    language: Annotated[Name, Folded] | None = None
    languages: list[Annotated[Name, Folded]] = Field(default_factory=list)
    entry_point: Name
    """`file::function`, or the name of a function in main.py."""
    destination_passing_style: bool | None = None
    """Whether outputs are passed after the inputs. Left out, the function's parameters decide."""
    mutates: list[Name] = Field(default_factory=list)
    """The inputs that it changes."""
    binding: Annotated[str, Folded] | None = None
    """How C++ or CUDA is called: `torch` or `tvm-ffi`. Left out, the sources decide."""
    compile_options: CompileOptions | None = None
    dependencies: Texts = Field(default_factory=list)
    target_hardware: Texts = Field(default_factory=list)
    build_steps: Texts = Field(default_factory=list)
    """The first generation's shell commands. They are not run."""

    @model_validator(mode="after")
    def _names_a_language(self) -> Self:
        if not self.language and not self.languages:
            raise ValueError("the required key 'language' is missing. Add it.")
        return self


class Solution(OpenModel):
    name: Name
    definition: Name | None = None
    workload: Name | None = None
    """The Definition's name in the first generation, whose functions are called by keyword."""
    spec: BuildSpec
    sources: list[SourceFile] = Field(min_length=1)
    _path: Path = PrivateAttr()

    @property
    def path(self) -> Path:
        """The file that it was read from."""
        return self._path

    @property
    def workload_name(self) -> str:
        """Its Definition's name, under whichever key the file gives it."""
        return self.definition or self.workload or ""

    @property
    def files(self) -> dict[str, str]:
        """The sources' contents, by path."""
        return {source.path: source.content for source in self.sources}

    def error(self, problem: str, *location: str | int) -> InputError:
        return InputError(self.path, place_in(self.path, location), problem)

    @property
    def languages(self) -> list[str]:
        return self.spec.languages or [self.spec.language or ""]

    @property
    def entry_point(self) -> tuple[str, str]:
        """The file and the function."""
        file, _, function = self.spec.entry_point.rpartition("::")
        paths = [source.path for source in self.sources]
        return PureWindowsPath(file or (paths[0] if len(paths) == 1 else "main.py")).as_posix(), function

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if not self.workload_name:
            raise ValueError("the required key 'definition' is missing. Add it, with the Definition's name.")
        paths = [source.path for source in self.sources]
        folders = {str(folder) for path in paths for folder in PurePosixPath(path).parents}
        if len(set(paths) - folders) < len(paths):
            raise ValueError("two sources have the same path. Rename or remove one.")
        file = self.entry_point[0]
        if file not in paths and (self.definition or any(path.endswith(".py") for path in paths)):
            raise ValueError(f"the entry point is in {file!r}, which is not among `sources`. {suggestion(file, paths)}")
        return self


def read_solution(path: Path) -> Solution:
    solution = validate(Solution, read_json(path), path)
    solution._path = path
    for index, source in enumerate(solution.sources):
        beside, is_left_out = path.parent / source.path, "content" not in source.model_fields_set
        # To SOL-ExecBench, whose files have `languages`, an empty content is left out too.
        if (is_left_out or (solution.spec.languages and not source.content)) and os.path.isfile(beside):
            solution.sources[index] = source.model_copy(update={"content": read_text(beside)})
        elif is_left_out:
            problem = f"the key 'content' is missing, and there is no file {beside}. Add one of the two."
            raise solution.error(problem, "sources", index)
    return solution
