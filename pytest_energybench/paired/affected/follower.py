"""Watches what the scout's process runs, reads and starts, from before the project's first import.

What happens during an import is noted for that statement. A test is stopped just before it would meet the change, so
nothing that the change computes is ever cached for a later test. Where that comes too late, the process is spoilt,
and a new one takes the next test.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import resource
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import psutil

from pytest_energybench.paired.affected.reach import Compiled, Ran, Reach, Read, Use
from pytest_energybench.paired.affected.sources import ANY_NAME, Source
from pytest_energybench.paired.affected.trees import Trees
from pytest_energybench.system import janitor
from pytest_energybench.system.opened_files import OpenedFiles
from pytest_energybench.system.processes import libraries_in, module_files

_Frame = types.FrameType
_CHILD = "it starts another process, which cannot be followed"
_UNFOLLOWED = {
    **dict.fromkeys(["subprocess.Popen", "os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn"], _CHILD),
    "socket.connect": "it talks to another process, which cannot be followed",
    "sys.settrace": "it sets a tracer of its own, and so cannot be followed",
}
_TORCH_COMPILE = "it runs torch.compile, which cannot be followed"
_STORED = ", and an earlier test may have stored a result of that"
_IMPORT_ATTRIBUTES = {"__spec__", "__path__", "__name__", "__file__", "__class__", "__loader__", "__package__"}

# Callers, by the start of their module's name.
_IMPORTERS = ("importlib._bootstrap", "_frozen_importlib", "importlib.metadata", "_pytest.assertion")
_SOURCE_READERS = (*_IMPORTERS, "linecache")
_SELF_CONTAINED = ("triton", "platform", "ctypes.util", "cpuinfo")  # their processes and caches hold no work of ours
_NO_COMPILERS = ("_pytest", "pytest_energybench", "triton", "unittest", "typing")  # Triton's launches are followed
_A_LIBRARYS_IMPORT, _SIGNATURE = "<module>", "<signature>"


class Follower:
    __name__ = "energybench-follower"  # among pytest's plugins

    def __init__(self, trees: Trees, bases_modules: Mapping[str, str], stored: Mapping[str, dict[str, str]]) -> None:
        """`stored` is what `stored_by_tests` gave in the process before this one."""
        self._trees, self._bases_modules, self._stored, self._reach = trees, bases_modules, stored, Reach()
        self._paths: dict[str, Path] = {}
        """Of the project's files that have run."""
        self._on_call_in: dict[str, Callable[[_Frame], object] | None] = {}
        self._importing: list[_Frame] = []
        self._uses: set[Use] = set()
        """Of the test, or before the first, of the project's hooks."""
        self._is_collected = False
        self._own_work = threading.local()
        self._native_opens: OpenedFiles | None = None
        self._opened: set[Path] = set()
        self._written: set[Path] = set()
        self._has_started_a_tool = False
        self._removed_modules = {
            path.parent.name if path.stem == "__init__" else path.stem
            for path in trees.on_one_side
            if path.suffix == ".py" and not path.exists()
        }
        self.stop: Callable[[str], NoReturn] | None = None
        """Ends the test. Set while that is safe."""
        self.reason: str | None = None
        """Why the test must be measured."""

    def start(self) -> None:
        for path in self._trees.changed & {Path(os.path.realpath(one)) for one in module_files().values()}:
            self._reach.reason_for_all = f"{self._trees.shown(path)} changed, and Python loads it as it starts"
        self._watched_module = _module_type(self._own(self._on_attribute))
        self._on_event = self._own(self._on_audited_event)
        if any(path.suffix != ".py" for path in self._trees.changed):  # no audit event tells of a look at a file
            for name in ("stat", "access"):
                setattr(os, name, _preceded_by(getattr(os, name), self._own(self._on_look)))
        sys.meta_path.insert(0, self)
        self._trace_again()
        sys.addaudithook(self._audit)

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name.rpartition(".")[2] in self._removed_modules and not self._is_for_a_library(sys._getframe()):
            self._own(self._note)(f"it imports {name}, and a module of that name is gone")

    def note_collected(self) -> None:
        """Work out how far the change reaches."""
        with self._unwatched():
            reach = self._reach
            reach.reason_for_all = reach.reason_for_all or self._why_other_modules() or self._why_natively_read()
            reach.settle()
            if reason := reach.why_any(self._uses, is_repeated=False):
                reach.reason_for_all = reach.reason_for_all or f"{reason}, and a hook of pytest's uses that"
            self._is_collected = True
            for source in reach.sources.values():
                source.reasons |= self._stored.get(source.shown, {})

    @property
    def reason_for_all(self) -> str | None:
        return self._reach.reason_for_all

    @contextlib.contextmanager
    def following_a_test(self) -> Iterator[None]:
        """Sets `reason` if the test meets the change, or does what cannot be followed."""
        with self._unwatched():
            self._why_natively_read()  # what other processes have opened meanwhile
            self._uses, self._has_started_a_tool, self.reason, children = set(), False, None, _children()
            self._trace_again()
            if torch := sys.modules.get("torch"):  # or a backward pass on CUDA would run in a thread with no tracer
                torch.autograd.set_multithreading_enabled(False)
        yield
        with self._unwatched():
            self.reason = (
                self.reason
                or self.reason_for_all
                or self._reach.why_any(self._uses, is_repeated=True)  # its own imports may have spread the change
                or self._why_natively_read()
                or (_CHILD if _children() != children and not self._has_started_a_tool else None)
            )
            if self.reason:
                self._written.clear()  # the measurement may write them anew

    def stored_by_tests(self) -> dict[str, dict[str, str]]:
        """For the process that follows a spoilt one: by file and name, what the last test may have stored."""
        with self._unwatched():
            ran = [use.function for use in self._uses if isinstance(use, Ran)]
            self._reach.note_stopped(ran, f"{self.reason}{_STORED}")
            sources = self._reach.sources.values()
            stored = {one.shown: {k: why for k, why in one.reasons.items() if _STORED in why} for one in sources}
        return {**self._stored, **stored}

    def why_libraries_matter(self) -> str | None:
        with self._unwatched():
            return self._trees.why_libraries_matter(libraries_in([os.getpid()]), self._paths.values())

    def _trace_again(self) -> None:
        """Python drops a tracer that has raised."""
        sys.settrace(self._trace)
        threading.settrace(self._trace)

    def _trace(self, frame: _Frame, _event: str, _argument: object) -> Any:
        if (filename := frame.f_code.co_filename) not in self._on_call_in:
            with self._unwatched():
                self._on_call_in[filename] = self._handler_for(frame)
        return handler(frame) if (handler := self._on_call_in[filename]) else None

    def _handler_for(self, frame: _Frame) -> Callable[[_Frame], object] | None:
        filename = frame.f_code.co_filename
        path = Path(os.path.realpath(_imported_file(frame) or filename))
        if self._trees.in_base(path) and path.is_file():
            self._paths[filename] = path
            return self._own(self._on_own_call)
        if path.parts[-3:-1] == ("triton", "runtime"):
            return self._own(self._on_triton_call)
        return self._own(self._on_dynamo_call) if path.parts[-3:-1] == ("torch", "_dynamo") else None

    def _on_own_call(self, frame: _Frame) -> object:
        code, source = frame.f_code, self._source_of(frame)
        if _imported_file(frame):
            return self._begin_import(frame, source)
        line = code.co_firstlineno
        uses: list[Use] = [Ran(function, line) for function in source.functions_at(line)]
        whole = [*source.statements, *source.removed] if code.co_name == "<module>" else source.statements_at(line)
        self._note(*(uses or whole))
        return None

    def _on_triton_call(self, frame: _Frame) -> None:
        if frame.f_code.co_name == "run":  # a helper can be an argument
            given = frame.f_locals
            self._note_compiled([given.get("self"), *given.get("args", ()), *given.get("kwargs", {}).values()])

    def _on_dynamo_call(self, frame: _Frame) -> None:
        if frame.f_code.co_name in ("compile_wrapper", "_compile"):
            self._note(_TORCH_COMPILE)

    def _source_of(self, frame: _Frame) -> Source:
        if (filename := frame.f_code.co_filename) not in self._reach.sources:
            self._watch_native_opens()
            path, name = self._paths[filename], frame.f_globals.get("__name__")
            own = self._trees.in_base(path)
            bases_text = own.read_bytes() if own and own.is_file() else None
            source = Source(self._trees.shown(path), path.read_bytes(), bases_text, is_main=name == "__main__")
            self._reach.sources[filename], source.namespace = source, frame.f_globals
            source.reasons |= self._stored.get(source.shown, {}) if self._is_collected else {}
        return self._reach.sources[filename]

    def _begin_import(self, frame: _Frame, source: Source) -> object:
        module, source.namespace = sys.modules.get(frame.f_globals.get("__name__", "")), frame.f_globals
        is_watched = type(module) is types.ModuleType and vars(module) is frame.f_globals
        if is_watched:
            self._reach.modules[id(module)], module.__class__ = source, self._watched_module
        self._importing.append(frame)
        frame.f_trace_lines = False

        def until_it_ends(_frame: _Frame, event: str, _argument: object) -> object:
            if event == "return":
                self._own(self._end_import)(frame, source, is_watched)
            return until_it_ends

        return until_it_ends

    def _end_import(self, frame: _Frame, source: Source, is_watched: bool) -> None:
        self._importing.remove(frame)
        if self._is_collected and not self._importing:
            self._reach.settle()
        if not is_watched:  # it is loaded by its path, and nothing will show which of its names are read
            self._note(Read(source, ANY_NAME))

    def _on_attribute(self, module: object, name: str, caller: _Frame) -> None:
        read = Read(source := self._reach.modules[id(module)], name)
        if self._importing and caller is self._importing[-1]:
            importer = self._source_of(caller)
            if imports := [one for one in importer.statements_at(caller.f_lineno) if one.imported]:
                for statement in imports:
                    if statement.imported == ANY_NAME:
                        importer.star_imports.add(source)
                    if name == ("__all__" if statement.imported == ANY_NAME else statement.imported):
                        self._reach.uses[statement].add(read)
                return
        if name == "__dict__" and caller.f_code.co_filename in self._paths:
            self._note(Read(source, ANY_NAME))
        elif read not in self._uses and any(self._own_frames(caller)):  # pytest looks at every name of a test module
            self._note(read)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "object.__getattr__":
            if arguments[1] == "__code__":
                self._on_event(event, arguments[0])
        elif event in _UNFOLLOWED or event in ("open", "os.listdir", "os.scandir"):
            self._on_event(event, *arguments)

    def _on_audited_event(self, event: str, subject: Any = None, *more: Any) -> None:
        frame = sys._getframe(3)  # past the wrapper and the hook
        if event == "object.__getattr__":
            is_own = getattr(getattr(subject, "__code__", None), "co_filename", "") in self._paths
            if is_own and not self._is_called_by(frame, *_NO_COMPILERS, _SIGNATURE):
                self._note_compiled([subject])
        elif event == "open":
            self._on_open(frame, _real(subject), flags=more[1])
        elif event in ("os.listdir", "os.scandir"):
            folder = _real(subject or ".")
            added = sorted(path for path in self._trees.on_one_side if path.parent == folder)
            if added and any(self._own_frames(frame)) and not self._is_called_by(frame, *_IMPORTERS):
                self._note(f"it lists the folder of {self._trees.shown(added[0])}, which only one side has")
        elif frame.f_globals is vars(threading):
            pass  # a new thread takes our tracer
        elif self._is_for_a_library(frame):
            self._has_started_a_tool = True
        elif self._is_collected or any(self._own_frames(frame)):
            self._note(_UNFOLLOWED[event])

    def _on_open(self, frame: _Frame, path: Path | None, flags: int) -> None:
        if not path or path.suffix == ".pyc" or path.is_relative_to(os.environ[janitor.VARIABLE]):
            return
        self._opened.add(path)
        if flags & (os.O_TRUNC | os.O_EXCL):
            self._written.add(path)
        if flags & os.O_WRONLY or path in self._written:
            return
        if path.suffix == ".py" and self._is_called_by(frame, *_SOURCE_READERS):
            return
        is_the_projects = self._trees.in_base(path)
        if not is_the_projects and self._is_for_a_library(frame):
            return
        # What we read to collect a dataset is in its items' content, and pytest's own files change no test.
        is_collecting = not self._is_collected and not any(self._own_frames(frame))
        if is_collecting and (
            not is_the_projects or self._is_called_by(frame, "pytest_energybench.plugin.", "iniconfig")
        ):
            return
        if reason := self._trees.why_reading_matters(path):
            self._note(reason)

    def _on_look(self, given: object) -> None:
        path = _real(given)
        if path not in self._trees.changed or path.suffix == ".py":
            return
        if any(self._own_frames(frame := sys._getframe())) and not self._is_called_by(frame, *_IMPORTERS):
            self._note(f"it looks for {self._trees.shown(path)}, which changed")

    def _note_compiled(self, values: Iterable[object]) -> None:
        functions = (
            function for value in values if callable(value) for function in self._reach.functions_behind(value)
        )
        self._note(*map(Compiled, functions))

    def _note(self, *uses: Use) -> None:
        if self._importing:
            frame = self._importing[-1]
            for statement in self._source_of(frame).statements_at(frame.f_lineno):
                self._reach.uses[statement].update(uses)
            return
        for use in [one for one in uses if one not in self._uses]:
            self._uses.add(use)
            if self._is_collected and not self.reason and (reason := self._reach.why(use, is_repeated=True)):
                self._stop_for(reason)

    def _stop_for(self, reason: str) -> None:
        self.reason = reason
        frames = self._own_frames(sys._getframe())
        running = [one for frame in frames for one in self._source_of(frame).functions_at(frame.f_code.co_firstlineno)]
        self._reach.note_stopped(running, f"{reason}{_STORED}")
        if self.stop and threading.current_thread() is threading.main_thread():
            self.stop(reason)

    def _why_other_modules(self) -> str | None:
        """An import can patch or register anything, so it matters which modules each side has loaded."""
        ours, theirs = module_files(), self._bases_modules
        for name in sorted(ours.keys() ^ theirs.keys()):
            file = ours.get(name) or theirs[name]
            if source := self._reach.sources.get(file):
                for statement in source.statements:
                    statement.reason = statement.reason or f"only this side imports {source.shown}"
            elif self._trees.is_the_bases(Path(file)) or ("." not in name and "-packages/" in file):
                return f"only {'this side' if name in ours else 'the base'} imports {name}"
        return None

    def _watch_native_opens(self) -> None:
        """Not from the start, as a plugin may run git then, which opens every changed file."""
        if self._native_opens is None:
            self._native_opens = OpenedFiles()
            for folder in {path.parent for path in self._trees.changed if path.suffix != ".py"}:
                if not self._native_opens.watch(folder):
                    self._reach.reason_for_all = f"inotify is at its limit, so {folder} cannot be watched"

    def _why_natively_read(self) -> str | None:
        """Native code, such as that of safetensors, opens a file with no audit event."""
        self._watch_native_opens()
        assert self._native_opens is not None
        unseen = (self._native_opens.since_last_asked() & self._trees.changed) - self._opened - self._written
        self._opened = set()
        data = sorted(path for path in unseen if path.suffix != ".py")
        return f"it reads {self._trees.shown(data[0])}, which changed" if data else None

    def _own_frames(self, frame: _Frame) -> Iterator[_Frame]:
        return (one for one in _frames(frame) if one.f_code.co_filename in self._paths)

    def _is_for_a_library(self, frame: _Frame) -> bool:
        return self._is_called_by(frame, _A_LIBRARYS_IMPORT, *_SELF_CONTAINED)

    def _is_called_by(self, frame: _Frame, *callers: str) -> bool:
        """Whether one of these is among the libraries that lie between the frame and the project's own code."""
        for one in itertools.takewhile(lambda one: one.f_code.co_filename not in self._paths, _frames(frame)):
            module, function = str(one.f_globals.get("__name__")), one.f_code.co_name
            is_import = function == "<module>" and module != "__main__"
            label = _SIGNATURE if function == "_signature_from_callable" else _A_LIBRARYS_IMPORT if is_import else ""
            if label in callers or (module != __name__ and module.startswith(callers)):
                return True
        return False

    def _own(self, handler: Callable[..., object]) -> Callable[..., object]:
        """The handler, deaf to the events of its own work."""

        def handle(*arguments: object) -> object:
            if getattr(self._own_work, "is_under_way", False):
                return None
            with self._unwatched():
                return handler(*arguments)

        return handle

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        before, self._own_work.is_under_way = getattr(self._own_work, "is_under_way", False), True
        try:
            yield
        finally:
            self._own_work.is_under_way = before


def _module_type(on_attribute: Callable[..., object]) -> type[types.ModuleType]:
    class WatchedModule(types.ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name not in _IMPORT_ATTRIBUTES:
                on_attribute(self, name, sys._getframe(1))
            return super().__getattribute__(name)

    return WatchedModule


def _preceded_by(look: Callable[..., object], note: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(look)
    def note_and_look(path: object, *args: object, **kwargs: object) -> object:
        note(path)
        return look(path, *args, **kwargs)

    for supporting in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supporting.update([note_and_look] if look in supporting else [])
    return note_and_look


def _imported_file(frame: _Frame) -> str | None:
    """The file of a module that is being run. Its cached code may name another folder, if the tree has been moved."""
    code, file = frame.f_code, frame.f_globals.get("__file__")
    is_a_module = code.co_name == "<module>" and isinstance(file, str)
    return file if is_a_module and os.path.basename(str(file)) == os.path.basename(code.co_filename) else None


def _frames(frame: _Frame | None) -> Iterator[_Frame]:
    while frame:
        yield frame
        frame = frame.f_back


def _real(path: object) -> Path | None:
    """None for a file descriptor, or for what is no path."""
    with contextlib.suppress(ValueError):
        if isinstance(path, str | bytes | os.PathLike):
            return Path(os.path.realpath(os.fsdecode(path)))
    return None


def _children() -> tuple[object, ...]:
    """Changes whenever a child starts or ends, by whatever means."""
    return {one.pid for one in psutil.Process().children()}, resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
