"""What the base sees of this machine: its own stand-ins for the user's tree, home and caches, and what it shares."""

from __future__ import annotations

import contextlib
import functools
import glob
import itertools
import json
import marshal
import os
import py_compile
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import platformdirs

from pytest_energybench.errors import EnergybenchError, option
from pytest_energybench.paired import redirect, seal
from pytest_energybench.paired.checkout import Checkout, entries_in, is_environment
from pytest_energybench.paired.seal import HIDDEN, READ_ONLY, WRITABLE
from pytest_energybench.system.git import HOOK_VARIABLES

PACKAGE = Path(__file__).resolve().parents[1]
SEALS = ("mount", "landlock", "none")
VERSION_FILES = ("version.py", "_version.py", "__version__.py")
"""Written by a build, and no part of the work."""

# Below the user's cache folder: downloads, and what is kept by its content.
_ALWAYS_SHARED_CACHES = ("huggingface", "torch/hub", *(f"pytest-energybench/{one}" for one in ("tensors", "sources")))
_SHARED_CACHES = ("llama.cpp", "modelscope", "kagglehub", "whisper", "clip", "pip", "uv", "ccache", "sccache")
# Any other hidden folder of the home may be a compiler's cache, as .triton, .nv and .cupy are.
_SHARED_HIDDEN_FOLDERS = {".config", ".local", ".ssh", ".aws", ".docker", ".kube", ".ollama", ".keras"}
_SHARED_HIDDEN_FOLDERS |= {".cargo", ".rustup", ".conda", ".pyenv", ".ccache"}
_NAMES_A_DOWNLOAD = re.compile(
    r"^(HF|HUGGINGFACE|TRANSFORMERS|SENTENCE|LLAMA|OLLAMA|TIKTOKEN|PIP|UV|S?CCACHE|RUNNER_TOOL)_.*(HOME|CACHE|MODELS|DIR)"
    r"|^TORCH_HOME$|(MODEL|DATA).*CACHE"
)
_NAMES_A_CACHE = re.compile("CACHE|JIT_DIR|WORKSPACE_BASE|TRITON_HOME")
_OWN_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "HF_MODULES_CACHE")
_SYSTEM_FOLDERS = ("usr", "lib", "lib64", "bin", "sbin", "opt", "nix", "dev", "run")
_DRIVERS = re.compile("lib(nv|cuda|cublas|cudnn|nccl)")
MOST_SEARCHED_BEHIND_A_LINK = 100_000  # entries, for further links. It may lead to a whole file server.
_MOST_SINGLY_SHARED = 256  # each takes a mount, so a folder of more is shared whole if all of it is asked for


class View:
    def __init__(
        self, checkout: Checkout, base: Path, home: Path, started_with: Mapping[str, str], method: str
    ) -> None:
        """`base` stands in for the user's tree, and `home` for their home folder. `method` is one of SEALS."""
        self.tree, self.base, self.method = checkout.tree, base, method
        self.is_revision = checkout.folder is None
        self._home, self._started_with = home, started_with
        users_home, users_cache = Path.home().resolve(), platformdirs.user_cache_path().resolve()
        self.stand_ins = {users_home: home, users_cache: home / ".cache", self.tree: base}
        self.rules = {self.tree: HIDDEN if base != self.tree else READ_ONLY}
        self.rules |= _cache_rules(users_cache, [self.tree, users_home, Path(tempfile.gettempdir())], started_with)
        self.rules |= dict.fromkeys({base, home} - {self.tree}, WRITABLE)
        self.links: set[Path] = set()
        """Those that the base was given."""
        repository = checkout.repository
        self._untracked = set(repository.untracked(ignored=False)) if repository else {self.tree}
        self._ignored = set(repository.untracked(ignored=True)) if repository else set()
        self._furnish_home(users_home, users_cache)
        self.keep_readable([PACKAGE, *([repository.git_path("objects")] if repository else [])])

    def stand_in_for(self, path: Path) -> Path | None:
        """The base's own place for one of the user's."""
        place = next((one for one in (path, *path.parents) if one in self.stand_ins), None)
        return place and self.stand_ins[place] / path.relative_to(place)

    def access_to(self, path: Path) -> str:
        return next((self.rules[one] for one in (path, *path.parents) if one in self.rules), WRITABLE)

    def is_ignored(self, path: Path) -> bool:
        """Whether git ignores it. For a file of an installed copy: whether its build made it."""
        if path.is_relative_to(self.tree) and self.access_to(path.parent) != READ_ONLY:
            return not self._ignored.isdisjoint((path, *path.parents))
        own = self.stand_in_for(path)
        source = self.tree / own.relative_to(self.base) if own and own.is_relative_to(self.base) else None
        return source is not None and (not source.exists() or not self._ignored.isdisjoint((source, *source.parents)))

    def is_untracked(self, path: Path) -> bool:
        return self.is_ignored(path) or not self._untracked.isdisjoint((path, *path.parents))

    def untracked(self) -> list[Path]:
        """The files and whole folders of the tree that git does not track."""
        return sorted(self._ignored | self._untracked)

    def hide(self, copies: Mapping[Path, Path]) -> None:
        """Hide what was installed from the change. Each copy has its source in the base for a stand-in."""
        self.stand_ins |= copies
        self.rules |= dict.fromkeys(copies, HIDDEN)

    def keep_readable(self, paths: Iterable[Path]) -> None:
        self.rules |= {real: READ_ONLY for path in paths if self.access_to(real := path.resolve()) == HIDDEN}

    def protect(self, path: Path) -> None:
        """Make it read-only, unless it is hidden or the base's own. Devices and pipes stay as they are."""
        is_own = any(self.rules.get(own) == WRITABLE and path.is_relative_to(own) for own in (self.base, self._home))
        is_data = (os.path.isdir(path) or os.path.isfile(path)) and path.parts[1:2] not in ((), ("proc",), ("sys",))
        if is_data and not is_own and self.access_to(path) == WRITABLE:
            self.rules[path] = READ_ONLY

    def guard_links(self) -> None:
        """Protect all that a link in the user's tree or in the base leads to, directly or by further links."""
        left_out = [path for path, access in self.rules.items() if access == WRITABLE]
        folders, seen = list({self.tree, self.base}), set[Path]()
        while folders:
            folder = folders.pop()
            entries = entries_in(folder, left_out)
            if folder not in (self.tree, self.base):
                entries = itertools.islice(entries, MOST_SEARCHED_BEHIND_A_LINK)
            for target in {Path(os.path.realpath(one)) for one in entries if one.is_symlink()} - seen:
                seen.add(target)
                self.protect(target)
                if self.rules.get(target) == READ_ONLY and not is_environment(target):
                    folders.append(target)
                if folder == self.base and not self.is_revision and self.is_ignored(target):  # the user's own sharing
                    self.keep_readable([target])

    def share_matches(self, pattern: str, start: Path) -> None:
        """A relative pattern starts at `start`."""
        whole = os.path.normpath(os.path.join(glob.escape(str(start)), os.path.expanduser(pattern)))
        matches = set(map(Path, glob.glob(whole, recursive=True, include_hidden=True)))
        if len(matches) > _MOST_SINGLY_SHARED:
            folders = {path.parent for path in matches}
            matches |= {folder for folder in folders if matches.issuperset(folder.iterdir())}
        self.share(sorted(matches))
        for path in matches:
            self.protect(path.resolve())

    def share(self, paths: Iterable[Path]) -> bool:
        """Let the base read what git does not track of these files and folders. Says whether any is new to it."""
        rules_before, links_before = dict(self.rules), len(self.links)
        for path in paths:
            self._share(Path(os.path.abspath(path)))
        return self.rules != rules_before or len(self.links) > links_before

    def _share(self, path: Path) -> None:
        real, own = path.resolve(), self.stand_in_for(path)
        is_in_tree = path.is_relative_to(self.tree)
        if own is None or not os.path.exists(real) or not self.links.isdisjoint((own, *own.parents)):
            return
        if own.is_dir() and own.resolve() == own and not path.is_symlink():
            for inner in path.iterdir() if own != path and path.name != ".git" else ():
                self._share(inner)
        elif (own.is_symlink() or not own.exists()) and (not is_in_tree or self.is_untracked(path)):
            self.keep_readable([real])
            self.protect(real)
            if self.is_revision or not is_in_tree:  # a folder of the user's is left as it is
                self._link(own, real)

    def _link(self, own: Path, target: Path) -> None:
        if any(folder.is_symlink() for folder in own.parents):  # what is behind it is not the base's to add to
            return
        with contextlib.suppress(FileExistsError, NotADirectoryError):  # the base has its own, or a worker was first
            own.parent.mkdir(parents=True, exist_ok=True)
            own.symlink_to(target)
        if own.is_symlink() and own.readlink() == target:
            self.links.add(own)

    def copy_version_files(self) -> None:
        """A package often cannot be imported without the one that its build wrote."""
        places = [path for path, access in self.rules.items() if access == HIDDEN and path not in self._ignored]
        copies = (path for path in places if path != self.tree and self.stand_ins[path].is_relative_to(self.base))
        for file in (*self._ignored, *(copy / name for copy in copies for name in VERSION_FILES)):
            own = self.stand_in_for(file)
            if file.name in VERSION_FILES and file.is_file() and own and own.parent.is_dir() and not own.exists():
                shutil.copy(file, own)

    def _furnish_home(self, users_home: Path, users_cache: Path) -> None:
        """Link all that is known to hold no build. The links of an earlier run go, as it may have shared more."""
        (own_cache := self._home / ".cache").mkdir(parents=True, exist_ok=True)
        for link in [one.path for one in entries_in(self._home) if one.is_symlink()]:
            if not Path(link).resolve().is_relative_to(self._home.parent) and Path(link).readlink().is_absolute():
                os.unlink(link)
        for name in _ALWAYS_SHARED_CACHES:
            with contextlib.suppress(OSError):  # the change may be about to download the first model there
                (users_cache / name).mkdir(parents=True, exist_ok=True)
        downloads = {users_cache / name: own_cache / name for name in (*_ALWAYS_SHARED_CACHES, *_SHARED_CACHES)}
        named = (text for name, text in self._started_with.items() if _NAMES_A_DOWNLOAD.search(name) and text)
        for path in (path for path in (*downloads, *map(Path, named)) if os.path.isdir(path)):
            if self.access_to(real := path.resolve()) == HIDDEN and real not in self.rules:
                self.rules[real] = READ_ONLY if real.is_relative_to(self.tree) else WRITABLE
            if own := downloads.get(path) or (not path.is_absolute() and self.is_revision and self.stand_in_for(real)):
                self._link(own, real)
        for path in users_home.iterdir() if os.access(users_home, os.R_OK) else ():
            if not (path.name.startswith(".") and os.path.isdir(path)) or path.name in _SHARED_HIDDEN_FOLDERS:
                self._link(self._home / path.name, path)

    def variables(self, cwd: Path, users_cwd: Path) -> dict[str, str]:
        """Those that pytest was started with, with the base's own places for the user's tree, home and caches."""
        variables = {name: text for name, text in self._started_with.items() if name not in HOOK_VARIABLES}
        if python_path := variables.get("PYTHONPATH"):
            variables["PYTHONPATH"] = os.pathsep.join(str(users_cwd / one) for one in python_path.split(os.pathsep))
        caches = [
            name
            for name, text in variables.items()
            if _NAMES_A_CACHE.search(name) and os.path.isabs(text) and not _NAMES_A_DOWNLOAD.search(name)
        ]
        variables = {
            name: os.pathsep.join(map(self._moved, text.split(os.pathsep))) for name, text in variables.items()
        }
        variables |= {name: str(self._home / ".cache" / name.lower()) for name in (*caches, *_OWN_CACHES)}
        variables |= {"HOME": str(self._home), "XDG_CACHE_HOME": str(self._home / ".cache"), "PWD": str(cwd)}
        return variables if self.is_revision else variables | {"PYTHONDONTWRITEBYTECODE": "1"}

    def users_caches(self) -> list[Path]:
        """Where the change's side keeps what the base makes for itself."""
        names = [name for name in self._started_with if _NAMES_A_CACHE.search(name) or name in (*_OWN_CACHES, "TMPDIR")]
        return [Path(self._started_with[name]).resolve() for name in names if self._started_with[name]]

    def is_the_changes(self, path: Path) -> bool:
        own = self.stand_in_for(path)
        return own is not None and own.is_relative_to(self.base) and self.access_to(path) == HIDDEN

    def _moved(self, text: str) -> str:
        if os.path.isabs(text) and self.is_the_changes(real := Path(os.path.realpath(text))):
            own = self.stand_in_for(real)
            return str(own) if own and (self.is_revision or own.exists()) else text
        return text

    def sealed(self, program: Sequence[str], scratch: Path) -> list[str]:
        """The command that runs the program with this view. It may also write in `scratch`."""
        if self.method == "none":
            return list(program)
        return _sealed(self.method, self.rules | {scratch: WRITABLE}, self.stand_ins, scratch, program)

    def redirecting(self, scratch: Path, python_path: str | None) -> str:
        """Write the redirection of imports into a scratch folder, and return the PYTHONPATH that switches it on."""
        (site := scratch / "site").mkdir()
        py_compile.compile(str(shutil.copy(redirect.__file__, site / "sitecustomize.py")))
        stand_ins = {str(path): str(self.stand_ins[path]) if self.is_the_changes(path) else None for path in self.rules}
        stand_ins[str(scratch)] = None
        settings = (stand_ins, str(PACKAGE.parent), self.method != "mount")  # there, a path leads to the stand-in
        (site / redirect.SETTINGS_FILE).write_bytes(marshal.dumps(settings))
        return os.pathsep.join(filter(None, [str(site), python_path]))


def is_installed(path: Path) -> bool:
    """Whether a file outside the tree came with the system, a package or a download, and so is not made from it."""
    is_the_systems = not set(path.parts[1:2]).isdisjoint(_SYSTEM_FOLDERS) or bool(_DRIVERS.match(path.name))
    is_a_packages = not {"site-packages", "dist-packages", "huggingface"}.isdisjoint(path.parts)
    return is_the_systems or is_a_packages or path.is_relative_to(Path(sys.base_prefix).resolve())


def _cache_rules(cache: Path, others: Iterable[Path], variables: Mapping[str, str]) -> dict[Path, str]:
    """Hide the user's cache folder, unless it has other uses too. What a variable names in it stays as it is."""
    texts = (text for name, text in variables.items() if not _NAMES_A_CACHE.search(name) and name not in _OWN_CACHES)
    named = {Path(os.path.realpath(one)) for text in texts for one in text.split(os.pathsep) if os.path.isabs(one)}
    if cache in named or any(one.is_relative_to(cache) for one in others):
        return {}
    return {cache: HIDDEN} | {path: WRITABLE for path in named if path.is_relative_to(cache)}


def _sealed(
    method: str, rules: seal.Rules, stand_ins: Mapping[Path, Path], scratch: Path, program: Sequence[str]
) -> list[str]:
    plan = {
        "method": method,
        "rules": {str(path): access for path, access in rules.items()},
        "stand_ins": {str(path): str(own) for path, own in stand_ins.items()},
    }
    (scratch / "seal.json").write_text(json.dumps(plan))
    return [sys.executable, "-I", "-S", seal.__file__, str(scratch / "seal.json"), *program]


def choose_seal(wanted: str) -> str:
    """The best of SEALS that works here, unless one is named. `none` has to be."""
    causes = []
    for method in SEALS[:-1] if wanted == "auto" else [wanted]:
        if method == "none" or not (cause := _why_it_fails(method)):
            return method
        causes.append(f"{method} fails with `{cause}`")
    raise EnergybenchError(
        f"nothing here can keep the base from your files: {', and '.join(causes)}. Allow user namespaces, or use Linux "
        f"5.19 or later with Landlock, and Docker 23 or later. If this checkout is thrown away, and no test names it "
        f"by an absolute path, pass {option('against_seal', 'none')}."
    )


@functools.cache
def _why_it_fails(method: str) -> str:
    with tempfile.TemporaryDirectory(prefix="energybench-") as folder:
        scratch = Path(folder).resolve()
        (hidden := scratch / "hidden").mkdir()
        (kept := hidden / "kept").touch()
        command = _sealed(method, {hidden: HIDDEN, kept: READ_ONLY}, {hidden: scratch / "own"}, scratch, [])
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    return (os.fsdecode(done.stderr).strip() or f"status {done.returncode}") if done.returncode else ""
