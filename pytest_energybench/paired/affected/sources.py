"""A Python file as its top-level statements and their functions, each marked if the base's version differs.

A function's signature and body count only where the function is used. All else, such as a decorator or a class
attribute, is part of its statement, which runs on import. Comments, docstrings and layout count for nothing.
"""

from __future__ import annotations

import ast
import dataclasses
import difflib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeGuard

Chain = tuple[str, ...]
"""A name and its attributes, as in `ops.norm.EPSILON`."""
ANY_NAME = "*"

_Def = ast.FunctionDef | ast.AsyncFunctionDef
_SEES_ALL_NAMES = {"globals", "eval", "exec"}
_MUTATORS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "discard", "clear"}


@dataclasses.dataclass
class Effects:
    """What some code may leave behind."""

    writes: set[Chain] = dataclasses.field(default_factory=set)
    commands: set[Chain] = dataclasses.field(default_factory=set)
    """The calls whose result is dropped, and which are therefore made for an effect."""


@dataclasses.dataclass(eq=False)
class Function:
    """A function or a method, with all that is nested in it."""

    statement: Statement
    name: str
    lines: range
    text: str
    is_decorated: bool
    reads: set[Chain]
    own_attributes: set[str]
    """Those of `self` or `cls` that it names."""
    effects: dict[int, Effects]
    """By the first line of each scope in it, since a decorator runs without its wrapper."""
    reason: str | None = None
    """Why it may do other work than the base's."""


@dataclasses.dataclass(eq=False)
class Statement:
    source: Source
    lines: range
    text: str = ""
    binds: set[str] = dataclasses.field(default_factory=set)
    reads: set[Chain] = dataclasses.field(default_factory=set)
    calls: set[Chain] = dataclasses.field(default_factory=set)
    imported: str | None = None
    """For `from module import name`, that name."""
    has_effects: bool = False
    """Whether it does more than bind names, as `torch.set_num_threads(1)` does."""
    functions: list[Function] = dataclasses.field(default_factory=list)
    reason: str | None = None

    def __str__(self) -> str:
        place = f"{self.source.shown}:{self.lines.start}"
        return f"{min(self.binds)} ({place})" if len(self.binds) == 1 else f"the statement at {place}"


class Source:
    def __init__(self, shown: str, text: bytes, bases_text: bytes | None, is_main: bool = False) -> None:
        """`bases_text` is None where the base lacks the file, or does not import it."""
        self.shown, self.namespace, self._is_main = shown, dict[str, Any](), is_main
        self.statements, self.removed = self._parsed(text), list[Statement]()
        self.reasons: dict[str, str] = {}
        """By name, why its value may differ from the base's."""
        self.star_imports: set[Source] = set()
        self._functions_at: dict[int, list[Function]] = {}
        if bases_text != text:
            self._compare_with(self._parsed(bases_text or b""))

    def statements_at(self, line: int) -> list[Statement]:
        return [one for one in self.statements if line in one.lines]

    def functions_at(self, line: int) -> list[Function]:
        if line not in self._functions_at:
            near = (function for statement in self.statements_at(line) for function in statement.functions)
            self._functions_at[line] = [one for one in near if line in one.lines]
        return self._functions_at[line]

    def _parsed(self, text: bytes) -> list[Statement]:
        try:
            with warnings.catch_warnings(action="ignore"):
                body = ast.parse(text).body
        except (SyntaxError, ValueError):  # the base's, which then has nothing in common with ours
            return []
        run = (one for one in body if not _is_docstring(one) and (self._is_main or not _is_for_main(one)))
        return [_statement(self, part) for node in run for part in _one_name_each(node)]

    def _compare_with(self, bases: list[Statement]) -> None:
        texts = ([one.text for one in side] for side in (bases, self.statements))
        matcher = difflib.SequenceMatcher(None, next(texts), next(texts), autojunk=False)
        for kind, old_from, old_to, new_from, new_to in matcher.get_opcodes():
            old, new = bases[old_from:old_to], self.statements[new_from:new_to]
            if kind == "equal":
                for before, after in zip(old, new, strict=True):
                    _compare_functions(before, after)
                continue
            self.removed += old
            for statement in old:
                statement.reason = f"the base's {statement} changed or is gone"
            for statement in new:
                statement.reason = f"{statement} changed"


def _compare_functions(before: Statement, after: Statement) -> None:
    for old, new in zip(before.functions, after.functions, strict=True):
        if old.text != new.text:
            new.reason = f"{new.name} ({after.source.shown}:{new.lines.start}) changed"
            for effects in old.effects.values():  # what it no longer does is a change too
                new.effects[new.lines.start].writes |= effects.writes
            new.effects[new.lines.start].commands |= old.effects[old.lines.start].commands


def _one_name_each(node: ast.stmt) -> Iterator[ast.stmt]:
    """Split an import, so that each name depends on its own origin alone."""
    if isinstance(node, ast.ImportFrom):
        yield from (ast.copy_location(ast.ImportFrom(node.module, [one], node.level), node) for one in node.names)
    elif isinstance(node, ast.Import):
        yield from (ast.copy_location(ast.Import([one]), node) for one in node.names)
    else:
        yield node


def _statement(source: Source, node: ast.stmt) -> Statement:
    statement = Statement(source, _lines(node))
    _FunctionTaker(statement, takes_lambdas=not isinstance(node, _Def | ast.ClassDef)).visit(node)
    nodes, effects = list(ast.walk(node)), _effects(ast.walk(node), set())
    statement.text, statement.reads = ast.dump(node), _reads(nodes)
    statement.binds = {node.name} if isinstance(node, ast.ClassDef) else set(_bound_names(nodes))
    called = [one.func for one in nodes if isinstance(one, ast.Call)]
    called += [decorator for one in nodes if isinstance(one, _Def | ast.ClassDef) for decorator in one.decorator_list]
    statement.calls = set(filter(None, map(_chain, called)))
    statement.calls |= {(*_chain(one.target), "__iadd__") for one in nodes if _extends_a_name(one)}
    statement.imported = node.names[0].name if isinstance(node, ast.ImportFrom) else None
    statement.has_effects = bool(effects.writes or effects.commands)
    return statement


class _FunctionTaker(ast.NodeTransformer):
    """Takes the functions out of a statement, and leaves their names and decorators."""

    def __init__(self, statement: Statement, takes_lambdas: bool) -> None:
        self._statement, self._takes_lambdas = statement, takes_lambdas

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _Def) or (isinstance(node, ast.Lambda) and self._takes_lambdas):
            self._statement.functions.append(_function(self._statement, node))
            node.args = ast.arguments([], [], None, [], [], None, [])
            vars(node).update(body=[] if isinstance(node, _Def) else ast.Constant(None), returns=None)
            return node
        return None if _is_docstring(node) else self.generic_visit(node)


def _function(statement: Statement, node: _Def | ast.Lambda) -> Function:
    body = [node.body] if isinstance(node, ast.Lambda) else [one for one in node.body if not _is_docstring(one)]
    inside = [one for part in body for one in ast.walk(part)]
    parameters = {one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)}
    chains, declared = _reads(inside), {name for one in inside if isinstance(one, ast.Global) for name in one.names}
    local = (parameters | set(_bound_names(inside))) - declared
    scopes = [node, *(one for one in inside if isinstance(one, _Def))]
    effects = {_lines(scope).start: _effects(_in_scope(scope), local) for scope in scopes}
    effects[_lines(node).start].writes |= {(name,) for name in declared}
    return Function(
        statement,
        name=getattr(node, "name", "a lambda"),
        lines=_lines(node),
        text="".join(map(ast.dump, filter(None, [node.args, getattr(node, "returns", None), *body]))),
        is_decorated=bool(getattr(node, "decorator_list", ())),
        reads={chain for chain in chains if chain[0] not in parameters} | _reads(list(ast.walk(node.args))),
        own_attributes={chain[1] for chain in chains if chain[0] in ("self", "cls") and chain[1:]},
        effects=effects,
    )


def _in_scope(scope: _Def | ast.Lambda) -> Iterator[ast.AST]:
    pending: list[ast.AST] = [scope.body] if isinstance(scope, ast.Lambda) else [*scope.body]
    while pending:
        yield (node := pending.pop())
        pending += () if isinstance(node, _Def) else ast.iter_child_nodes(node)


def _effects(nodes: Iterable[ast.AST], local: set[str]) -> Effects:
    writes, commands = [], []
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            writes.append(_chain(node))
        elif isinstance(node, ast.Call) and _is_mutator(node.func):
            writes.append(_chain(node.func)[:-1])
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call) and not _is_mutator(node.value.func):
            commands.append(_chain(node.value.func))
    return Effects(*({one for one in chains if one and one[0] not in local} for chains in (writes, commands)))


def _is_mutator(callee: ast.AST) -> bool:
    """Whether it changes a container, or by torch's naming, a tensor."""
    name = callee.attr if isinstance(callee, ast.Attribute) else ""
    return name in _MUTATORS or (name.endswith("_") and not name.endswith("__"))


def _chain(node: ast.AST) -> Chain:
    """Items and calls are looked through, so `table[key].get(name)` gives table and get. Empty if it has no name."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _chain(node.value)) else ()
    return (
        _chain(node.value)
        if isinstance(node, ast.Subscript)
        else _chain(node.func)
        if isinstance(node, ast.Call)
        else ()
    )


def _reads(nodes: list[ast.AST]) -> set[Chain]:
    named = [one.target for one in nodes if isinstance(one, ast.AugAssign)]
    named += [one for one in nodes if isinstance(one, ast.Name | ast.Attribute) and isinstance(one.ctx, ast.Load)]
    chains = set(filter(None, map(_chain, named)))
    chains -= {chain[:-1] for chain in chains}
    return chains | {(ANY_NAME,) for chain in chains if chain[0] in _SEES_ALL_NAMES}


def _bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, _Def | ast.ClassDef):
            yield node.name


def _lines(node: ast.stmt | ast.expr) -> range:
    """From its first decorator, as Python numbers a function's code."""
    return range(min(one.lineno for one in (node, *getattr(node, "decorator_list", ()))), (node.end_lineno or 0) + 1)


def _is_docstring(node: ast.AST) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _extends_a_name(node: ast.AST) -> TypeGuard[ast.AugAssign]:
    return isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name)


def _is_for_main(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and not node.orelse and ast.unparse(node.test) == "__name__ == '__main__'"
