"""Describes the base's interpreter: its folders, its packages, and what `pip install .` copied there from the tree.

The base's interpreter runs this as a script, which also shows that it can, so it imports only the standard library.
"""

from __future__ import annotations

import filecmp
import importlib.metadata
import importlib.util
import json
import sys
import urllib.parse
from collections.abc import Collection, Iterator
from importlib.machinery import all_suffixes
from pathlib import Path

_DEEPEST_PACKAGE = 4
_NEEDED = ("pytest", "pytest_benchmark", "numpy", "psutil", "pydantic", "pynvml", "yaml")


def installed_copies(tree: Path, base: Path, shared_paths: Collection[str]) -> dict[str, str]:
    """For each installed copy, the place of its source in the base. `shared_paths` is the other side's `sys.path`."""
    sources = {source.name: source for source in _top_level_sources(base, _DEEPEST_PACKAGE)}
    copies = {path: sources.get(path.name, base / path.name) for path in _built_from(tree, shared_paths)}
    for folder in (Path(entry).resolve() for entry in sys.path if entry):
        for name, source in sources.items() if any(folder.glob("*.dist-info")) else ():
            copy, in_tree = folder / name, tree / source.relative_to(base)
            # In an interpreter of its own, a copy that fits the base too was installed for it.
            if _is_copy(copy, in_tree) and (str(folder) in shared_paths or not _is_copy(copy, source)):
                copies[copy] = source
    return {str(copy): str(source) for copy, source in copies.items() if copy.name != "pytest_energybench"}


def _top_level_sources(folder: Path, depth: int) -> Iterator[Path]:
    """The packages and modules that are in no package, the shallowest last."""
    inside = [path for path in folder.iterdir() if not path.name.startswith(".") and not path.is_symlink()]
    for path in inside:
        if depth and path.is_dir() and not any((path / name).exists() for name in ("__init__.py", "pyvenv.cfg")):
            yield from _top_level_sources(path, depth - 1)
    yield from (path for path in inside if path.suffix == ".py" or (path.is_dir() and any(path.glob("*.py"))))


def _built_from(tree: Path, shared_paths: Collection[str]) -> Iterator[Path]:
    """What pip says that it installed from the tree."""
    for distribution in importlib.metadata.distributions(path=list(shared_paths)):
        if _is_from(tree, distribution):
            code = (file for file in distribution.files or () if file.name.endswith(tuple(all_suffixes())))
            for name in {file.parts[0] for file in code} - {"..", "__pycache__"}:
                if not name.startswith(("_editable", "__editable")) and not name.endswith("_editable.py"):
                    yield Path(str(distribution.locate_file(name))).resolve()


def _is_from(tree: Path, distribution: importlib.metadata.Distribution) -> bool:
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    url = urllib.parse.urlsplit(origin.get("url", ""))
    source = Path(urllib.parse.unquote(url.path)).resolve()
    return url.scheme == "file" and "dir_info" in origin and source.is_relative_to(tree)


def _is_copy(copy: Path, source: Path) -> bool:
    """Whether the two hold the same Python, as far as both have it."""
    if copy == source or not copy.exists():
        return False
    files = [(file, copy / file.relative_to(source)) for file in source.rglob("*.py")] or [(source, copy)]
    both = [(one, other) for one, other in files if one.is_file() and other.is_file()]
    return any(one.stat().st_size for one, _ in both) and all(filecmp.cmp(*pair, shallow=False) for pair in both)


def _lacking() -> list[str]:
    lacking = [name for name in _NEEDED if not importlib.util.find_spec(name)]
    is_installed = any(importlib.metadata.distributions(name="pytest-energybench"))
    return lacking if is_installed else ["pytest-energybench"]


def _packages(tree: Path, sites: Collection[str]) -> list[str]:
    """All that a build may be made against. The user's own project is left out, as each commit moves its version."""
    folders = (folder for site in sites for folder in Path(site).glob("*.dist-info"))
    return sorted(one.name for one in folders if not _is_from(tree, importlib.metadata.Distribution.at(one)))


if __name__ == "__main__":
    tree, base, *shared_paths = sys.argv[1:]
    sites = [entry for entry in sys.path if entry and any(Path(entry).glob("*.dist-info"))]
    description = {
        "lacking": _lacking(),
        "prefix": sys.prefix,
        "folders": [sys.prefix, sys.base_prefix, *sites],
        "packages": [sys.version, *_packages(Path(tree), sites)],
        "copies": installed_copies(Path(tree), Path(base), shared_paths) if tree != base else {},
    }
    print(f"\n{json.dumps(description)}")
