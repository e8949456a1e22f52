"""Finds revisions and writes their files out, without changing the user's tree or its `.git`."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from pytest_energybench.errors import EnergybenchError, suggestion

_SUBMODULE_MODE = "160000"
_MOST_ANCESTORS = 100_000
_SHORT_COMMIT_CHARACTERS = 7
HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")


def short_commit(commit: str) -> str:
    return commit[:_SHORT_COMMIT_CHARACTERS]


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def around(cls, folder: Path) -> Repository:
        return cls(Path(cls(folder).run("rev-parse", "--show-toplevel")).resolve())

    def run(self, *arguments: str, **variables: str) -> str:
        # A git hook's variables would point a submodule's commands at the outer repository.
        inherited = {name: text for name, text in os.environ.items() if name not in HOOK_VARIABLES}
        environment = inherited | {"GIT_OPTIONAL_LOCKS": "0"} | variables
        try:
            done = subprocess.run(["git", *arguments], cwd=self.root, env=environment, capture_output=True)
        except FileNotFoundError:
            raise EnergybenchError("git is not installed.") from None
        if done.returncode:
            raise EnergybenchError(f"git says: {os.fsdecode(done.stderr).strip()}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def answer(self, *arguments: str) -> str | None:
        try:
            return self.run(*arguments)
        except EnergybenchError:
            return None

    def commit_of(self, revision: str) -> str | None:
        return self.answer("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")

    def existing_commit(self, revision: str) -> str:
        if not (commit := self.commit_of(revision)):
            raise EnergybenchError(f"{revision} is no revision of {self.root}. {self._how_to_fetch(revision)}")
        return commit

    def between(self, older: str, newer: str) -> dict[str, list[str]]:
        """The commits on any path from one to the other, without the older. Each has its parents, and follows them."""
        rows = self.run("rev-list", "--parents", "--ancestry-path", "--topo-order", "--reverse", f"{older}..{newer}")
        return {commit: parents for commit, *parents in map(str.split, rows.splitlines())}

    def base_commit(self, revision: str) -> str:
        """The commit, or for a branch, the one at which HEAD left it."""
        if not (commit := self.commit_of(revision)):
            raise EnergybenchError(f"it is no folder, and no revision of {self.root}. {self._how_to_fetch(revision)}")
        name = self.answer("rev-parse", "--verify", "--symbolic-full-name", "--end-of-options", revision) or ""
        if not name.startswith(("refs/heads/", "refs/remotes/")):
            return commit
        if merge_base := self.answer("merge-base", commit, "HEAD"):
            return merge_base
        way_out = "Run `git fetch --unshallow`" if self.is_shallow() else "Name a commit"
        raise EnergybenchError(f"this clone holds no commit that it shares with HEAD. {way_out}.")

    def ancestors(self, revision: str) -> list[str]:
        """The commit and those that it descends from, nearest first."""
        return self.run(
            "rev-list", "--date-order", f"--max-count={_MOST_ANCESTORS}", "--end-of-options", revision, "--"
        ).split()

    def export(self, commit: str, folder: Path, index: Path) -> None:
        """Write the commit's files, and those of the submodules that are checked out here. `index` is scratch."""
        folder.mkdir(parents=True, exist_ok=True)
        whole = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false", "-c", "core.hooksPath=/dev/null")
        index.unlink(missing_ok=True)
        self.run(*whole, "read-tree", commit, GIT_INDEX_FILE=str(index))
        self.run(*whole, f"--work-tree={folder}", "checkout-index", "--all", GIT_INDEX_FILE=str(index))
        for path, pinned in self.submodules(commit).items():
            submodule = Repository(self.root / path)
            if not submodule.commit_of(pinned):
                fetch = shlex.join(["git", "-C", str(submodule.root), "fetch", "origin", pinned])
                raise EnergybenchError(f"its submodule {path} is at a commit that is not here. Run `{fetch}`.")
            submodule.export(pinned, folder / path, index)

    def lend_history(self, commit: str, folder: Path) -> None:
        """Make a repository of an exported commit, as builds ask git for their version. It borrows our objects."""
        copy = Repository(folder)
        copy.run("init", "--quiet", "--template=", f"--object-format={self.run('rev-parse', '--show-object-format')}")
        (folder / ".git/objects/info/alternates").write_bytes(os.fsencode(f"{self.git_path('objects')}\n"))
        if self.is_shallow():
            shutil.copy(self.git_path("shallow"), folder / ".git")
        if tags := self.run("for-each-ref", "--format=%(objectname) %(refname)", "refs/tags"):
            (folder / ".git/packed-refs").write_bytes(os.fsencode(f"{tags}\n"))
        (folder / ".git/HEAD").write_text(f"{commit}\n")
        copy.run("read-tree", commit)

    def git_path(self, name: str) -> Path:
        return (self.root / self.run("rev-parse", "--git-path", name)).resolve()

    def submodules(self, commit: str) -> dict[str, str]:
        """By path, the commit of each of its submodules that is checked out here."""
        rows = (line.split(maxsplit=3) for line in self._listed("ls-tree", "-rz", commit))
        return {path: pinned for mode, _, pinned, path in rows if mode == _SUBMODULE_MODE and self._has_submodule(path)}

    def changed_since(self, commit: str) -> list[Path]:
        """The tracked files that differ from the commit's."""
        with tempfile.TemporaryDirectory() as scratch:  # `git diff` rewrites the index that it reads
            index = os.path.join(scratch, "index")
            with contextlib.suppress(FileNotFoundError):
                shutil.copy2(self.git_path("index"), index)
            paths = self._listed("diff", "--name-only", "--no-renames", "-z", commit, "--", GIT_INDEX_FILE=index)
        return [self.root / path for path in paths]

    def _has_submodule(self, path: str) -> bool:
        return (self.root / path / ".git").exists()

    def untracked(self, ignored: bool) -> list[Path]:
        """The files and whole folders that git ignores, or else those that it neither tracks nor ignores."""
        flags = ["--others", "--exclude-standard", "--directory", "-z", *(["--ignored"] if ignored else [])]
        found = [self.root / path for path in self._listed("ls-files", *flags)]
        for path in self.submodules("HEAD") if self.commit_of("HEAD") else ():
            found += Repository(self.root / path).untracked(ignored)
        return found

    def _listed(self, *arguments: str, **variables: str) -> list[str]:
        return self.run(*arguments, **variables).split("\0")[:-1]

    def is_shallow(self) -> bool:
        return self.answer("rev-parse", "--is-shallow-repository") == "true"

    def _how_to_fetch(self, revision: str) -> str:
        remotes = self.run("remote").split()
        fetch = ["git", "fetch", *(["--unshallow"] if self.is_shallow() else [])]
        remote, _, branch = revision.removeprefix("refs/remotes/").partition("/")
        if not remotes:
            branches = self.run("for-each-ref", "--format=%(refname:short)", "refs/heads").split()
            if not branches and not self.commit_of("HEAD"):
                return "It has no commit yet. Commit the code that you want to compare with."
            return f"This clone has no remote to `git fetch` it from. {suggestion(revision, branches or ['HEAD'])}"
        usual = "origin" if "origin" in remotes else remotes[0]
        if remote in remotes and branch:
            fetch += [remote, f"{branch}:refs/remotes/{remote}/{branch}"]
        elif re.fullmatch("[0-9a-f]{40,}", revision):
            fetch += [usual, revision]
        elif not re.search("[~^]|^[0-9a-f]{7,}$", revision):  # the rest of the history brings those
            fetch += [usual, f"{revision}:{revision}"]
        return f"To fetch it, run `{shlex.join(fetch)}`."
