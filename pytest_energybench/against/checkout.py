"""The base's files: a folder that the user names, or a revision that is written out to a scratch folder."""

from __future__ import annotations

import dataclasses
import math
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from pytest_energybench.against import write_guard
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.git import Repository

MOST_COPIED_BYTES = 512 * 2**20
_TENSORS = {".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".npy", ".npz", ".gguf", ".onnx", ".h5", ".pkl"}
_OTHER_DATA = {".json", ".jsonl", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".model", ".jinja"}


@dataclasses.dataclass(frozen=True)
class Checkout:
    name: str
    tree: Path
    """The user's own."""
    folder: Path
    """What stands for that tree on the base's side."""
    ignored: Sequence[Path] = ()
    """What git ignores in the tree, and so was built or fetched."""
    has_same_files: bool = False
    linked: Collection[Path] = ()
    """The user's files and folders that the base has links to, and must not be able to change."""


def check_out(wanted: str, root: Path, cwd: Path, scratch: Path) -> Checkout:
    """`wanted` is a revision or a folder, and `root` is pytest's."""
    root, folder = root.resolve(), (cwd / Path(wanted).expanduser()).resolve()
    try:
        repository = Repository.around(root)
    except EnergybenchError as error:
        if folder.is_dir():
            return Checkout(wanted, root, folder, has_same_files=folder == root)
        raise EnergybenchError(f"it is no folder, and a revision needs a git repository at {root}. {error}") from None
    ignored = repository.untracked(ignored=True)
    if folder.is_dir():
        if not wanted.startswith((".", "/")) and repository.commit_of(wanted):
            raise EnergybenchError(f"it is both a folder and a revision. Write ./{wanted}, or its full ref.")
        tree = repository.root if (folder / root.relative_to(repository.root)).is_dir() and folder != root else root
        return Checkout(wanted, tree, folder, ignored, has_same_files=folder == tree)
    commit, folder = repository.base_commit(wanted), scratch / "base" / repository.root.name
    repository.export(commit, folder, scratch / "index")
    new = repository.untracked(ignored=False)
    data = [*_data_files(ignored, _TENSORS | _OTHER_DATA), *_data_files(new, _TENSORS)]
    linked = _share(data, repository.root, folder)
    has_same_files = not new and repository.answer("diff-index", "--quiet", commit, "--") is not None
    name = commit[:7] if commit.startswith(wanted) else f"{wanted} ({commit[:7]})"
    return Checkout(name, repository.root, folder, ignored, has_same_files, linked)


def _share(data: Sequence[Path], tree: Path, base: Path) -> set[Path]:
    """Give the base copies of the smallest of these, and links to the rest. Return the places that the links lead to.

    A write through a link would reach the user's own file, so there are none where that cannot be refused.
    """
    sizes = {path: path.stat().st_size if path.is_file() else math.inf for path in data if os.access(path, os.R_OK)}
    left_bytes: float = MOST_COPIED_BYTES
    linked = set()
    for path in sorted(sizes, key=sizes.__getitem__):
        if os.path.lexists(own := base / path.relative_to(tree)):
            continue
        own.parent.mkdir(parents=True, exist_ok=True)
        if (left_bytes := left_bytes - sizes[path]) >= 0:
            shutil.copy2(path, own)
        elif write_guard.landlock_version():
            own.symlink_to(path)
            linked.add(tree if (real := path.resolve()).is_relative_to(tree) else real)
    return linked


def _data_files(paths: Sequence[Path], suffixes: set[str]) -> Iterator[Path]:
    """The files of these kinds, and the links to folders. Real folders are never shared: a build might write there."""
    for path in paths:
        if path.is_symlink() and path.is_dir():
            yield path
        elif not path.is_dir():
            yield from [path] * (path.suffix.lower() in suffixes)
        elif not _is_a_tools_folder(path) and os.access(path, os.R_OK | os.X_OK):
            yield from _data_files(list(path.iterdir()), suffixes)


def _is_a_tools_folder(path: Path) -> bool:
    is_environment = any(os.path.exists(path / name) for name in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))
    return is_environment or path.name in (".git", ".benchmarks", "node_modules") or path.suffix.endswith("-info")
