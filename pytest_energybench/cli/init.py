"""`energybench init`: a small working example in the user's repository."""

from __future__ import annotations

import importlib.util
import shlex
from importlib import resources
from pathlib import Path

from pytest_energybench.errors import InputError
from pytest_energybench.reports.text import printable

FOLDER = "energy"
_SUFFIX = ".in"  # so that neither pytest nor a linter takes the templates for our own code and data

_STORAGE = ".benchmarks"

_NEXT_STEPS = """
Measure the kernel, the function and the model, and save a baseline. The model is a download of about 350 MB:
  pytest {folder} --energybench --benchmark-save=main
Change a kernel in {folder}/conftest.py, and gate the change:
  pytest {folder} --energybench --benchmark-compare --energybench-compare-fail=energy:10%
To gate a branch, commit the example to main, and put --energybench-against=main in place of --benchmark-compare.
On a CPU that gate spends minutes on the model. To leave the model out, add -k "not distilgpt2"."""
_NO_TRANSFORMERS = "The model needs the `models` extra: pip install transformers accelerate. Or delete its config."


def write_example(repository: Path) -> int:
    """Write the example's files. A file that is there already is kept as it is."""
    folder = repository / FOLDER
    templates = resources.files(__package__).joinpath("templates").iterdir()
    for template in sorted((one for one in templates if one.name.endswith(_SUFFIX)), key=lambda one: one.name):
        path = folder / template.name.removesuffix(_SUFFIX)
        written = _create(path, template.read_bytes())
        print(printable(f"Wrote {path}" if written else f"Kept {path}, which was there already"))
    _ignore_saved_runs(repository / ".gitignore")
    print(_NEXT_STEPS.format(folder=printable(shlex.quote(str(folder)))))
    if not importlib.util.find_spec("transformers"):
        print(_NO_TRANSFORMERS)
    return 0


def _ignore_saved_runs(path: Path) -> None:
    """A saved run belongs to one card, so it has no place in git."""
    try:
        content = path.read_bytes() if path.exists() else b""
        if _STORAGE.encode() not in (line.strip().strip(b"/") for line in content.splitlines()):
            with path.open("ab") as file:
                file.write((b"\n" if content[-1:] not in b"\n" else b"") + f"{_STORAGE}/\n".encode())
            print(printable(f"Added {_STORAGE}/ to {path}"))
    except OSError as error:
        raise InputError(path, None, f"{error.strerror}. Add the line {_STORAGE}/ to it yourself.") from None


def _create(path: Path, content: bytes) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            return False
    except OSError as error:
        problem = f"the example cannot be written here: {error.strerror}. Name another folder."
        raise InputError(path.parent, None, problem) from None
    return True
