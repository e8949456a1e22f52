"""The one place where a user's text file becomes Python data, however it was saved."""

from __future__ import annotations

import contextlib
import csv
import io
import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from pytest_energybench.errors import InputError

MAX_JSON_BYTES = 256 * 2**20
MAX_CONFIG_BYTES = 2**20  # YAML and TOML parse slowly, and only hold settings
MAX_LINE_CHARACTERS = 64 * 2**20
MAX_NESTING = 64
MAX_YAML_VALUES = 1_000_000  # counted with every alias expanded
_CHARACTERS_PER_VALUE = 16  # an alias can multiply a long text too
HEAD_BYTES = 64 * 2**10
_BLOCK_BYTES = 2**20
LFS_POINTER = "version https://git-lfs.github.com/spec/"
_NO_BREAK_SPACE = "\u00a0"
_NO_BREAK_HINT = "there is a no-break space, as in text pasted from a page. Type a plain space."
_TOO_DEEP = f"values are nested more than {MAX_NESTING} deep. Flatten them."
_TOO_MANY_DIGITS = "a number has thousands of digits. Shorten it."
_NO_MEMORY = "there is not enough memory to read it. Split the file."
_BACKSLASH_HINT = "a backslash in double quotes starts an escape. In a path, write / or use single quotes."


def head(path: Path, size: int = HEAD_BYTES) -> str:
    """The start of a file, for telling what it is. Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            start = file.read(size)
    except OSError:
        return ""
    return start.decode(json.detect_encoding(start), errors="replace")


def read_document(path: Path) -> Any:
    """A YAML, TOML or JSON file, by its suffix."""
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return read_yaml(path)
    return read_toml(path) if suffix == ".toml" else read_json(path)


def read_text(path: Path, max_bytes: int = MAX_JSON_BYTES) -> str:
    with _opened(path) as file:
        size = path.stat().st_size
        if size > max_bytes:
            raise InputError(path, None, f"the file has {size:,} bytes and the limit is {max_bytes:,}. Split it.")
        data = bytearray()
        while block := file.read(_BLOCK_BYTES):
            data += block
            if len(data) > max_bytes:  # a pipe has no size to go by
                raise InputError(path, None, f"it holds more than the limit of {max_bytes:,} bytes. Split it.")
        try:
            text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        except UnicodeDecodeError as error:
            raise _undecodable(error, path, lines_before=0) from None
    _check_text(text, path, first_line=1)
    return text


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_lines(path: Path) -> Iterator[tuple[int, Any]]:
    """Each line's number and value, read lazily. Blank lines are passed over."""
    for number, line in enumerate(_lines(path), start=1):
        if text := line.rstrip():
            _check_text(text, path, number)
            yield number, parse_json(text, path, line=number)


def read_csv(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's line number and its cells by column, read lazily. Empty rows are passed over."""
    first_line = head(path).lstrip().partition("\n")[0]
    reader = csv.reader(_lines(path), delimiter=max(",;\t", key=first_line.count), skipinitialspace=True, strict=True)
    rows = (row for row in reader if any(map(str.strip, row)))
    try:
        columns = next(rows, [])
        if repeated := next((name for name in columns if name and columns.count(name) > 1), None):
            raise InputError(path, f"line {reader.line_num}", _duplicate(repeated))
        for row in rows:
            if any(row[len(columns) :]):
                raise csv.Error(f"it has {len(row)} cells for {len(columns)} columns")
            yield reader.line_num, {name: cell for name, cell in zip(columns, row, strict=False) if name}
    except csv.Error as error:
        problem = f"not valid CSV: {error}. Check its quotes, and that the first line names the columns."
        raise InputError(path, f"line {reader.line_num}", problem) from None


def _lines(path: Path) -> Iterator[str]:
    number = 0
    with _opened(path) as raw, io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4])) as file:
        try:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
                if len(line) > MAX_LINE_CHARACTERS:
                    problem = (
                        f"the line is longer than {MAX_LINE_CHARACTERS:,} characters. Put one object on each line."
                    )
                    raise InputError(path, f"line {number}", problem)
                if number == 1:
                    _check_text(line, path, number)
                yield line.lstrip("\ufeff")  # joined files have a byte-order mark in the middle
        except UnicodeDecodeError as error:
            raise _undecodable(error, path, lines_before=number) from None


def parse_json(text: str, path: Path, line: int | None = None) -> Any:
    """Parse JSON, with errors that give the place.

    `line` is the number of the line, when `text` is one line of a JSONL file.
    """
    place = f"line {line}" if line else None
    try:
        value = _JSON.decode(text)
        _check_nesting(value, path, place)
    except json.JSONDecodeError as error:
        place = f"line {line or error.lineno}, column {error.colno}"
        raise InputError(path, place, f"not valid JSON: {_json_hint(error, one_line=line is not None)}") from None
    except _DuplicateKeyError as error:
        place = place or f"line {_line_of_duplicate(text)}"
        raise InputError(path, place, _duplicate(error.args[0])) from None
    except RecursionError:
        raise InputError(path, place, _TOO_DEEP) from None
    except ValueError:
        raise InputError(path, place, _TOO_MANY_DIGITS) from None
    except MemoryError:
        raise InputError(path, place, _NO_MEMORY) from None
    return value


# Faults that the parsers of YAML and TOML would let through, or take minutes over.
_SETTINGS_FAULTS = {
    rf"(?m)^[ \w.-]*+[:=]? *+{_NO_BREAK_SPACE}": _NO_BREAK_HINT,  # it would become part of a key
    r"\b0[xob][\da-fA-F_]{2000}": _TOO_MANY_DIGITS,
    rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_NESTING}}}""": _TOO_DEEP,  # a dotted key
}


def _read_settings(path: Path) -> str:
    text = read_text(path, MAX_CONFIG_BYTES)
    for pattern, problem in _SETTINGS_FAULTS.items():
        if found := re.search(pattern, text):
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(path, f"line {line}", problem)
    return text


class _YamlLoader(yaml.SafeLoader):
    """Reads YAML's scalars as people mean them.

    YAML 1.1 takes 010 for 8, 12:30 for 750, the revision 2024-08-26 for a date, and 1e-5 for text.
    """

    _MEANT_AS = (
        ("str", re.compile(r"[-+]?0[\d_]+|[-+]?\d[\d_]*+:[\d:._]+|\d{4}-\d\d?-\d\d?.*")),
        ("float", re.compile(r"[-+]?\d++\.?\d*+[eE][-+]\d+")),  # with a sign, since 1234e56 may be a commit
    )

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0]:
            for name, pattern in self._MEANT_AS:
                if pattern.fullmatch(value):
                    return f"tag:yaml.org,2002:{name}"
        return super().resolve(kind, value, implicit)

    def fetch_more_tokens(self) -> Any:
        if self.flow_level > MAX_NESTING:  # the scanner slows down with every open bracket
            raise RecursionError
        return super().fetch_more_tokens()

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError, ValueError):
            problem = f"{node.value!r:.60} cannot be read as {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None


def read_yaml(path: Path) -> Any:
    text = _read_settings(path)
    try:
        loader = _YamlLoader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_yaml(root, path, sizes={}, depth=0)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"line {mark.line + 1}, column {mark.column + 1}" if mark else None
        raise InputError(path, place, f"not valid YAML: {_yaml_hint(error)}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(path, None, f"not valid YAML: {error}. Quote or remove that value.") from None
    except RecursionError:
        raise InputError(path, None, _TOO_DEEP) from None


def read_toml(path: Path) -> Any:
    try:
        value = tomllib.loads(_read_settings(path))
    except ValueError as error:
        raise InputError(path, None, f"not valid TOML: {error}. {_toml_hint(str(error))}") from None
    except RecursionError:
        raise InputError(path, None, _TOO_DEEP) from None
    _check_nesting(value, path, None)
    return value


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except MemoryError:
        raise InputError(path, None, _NO_MEMORY) from None
    except OSError as error:
        raise InputError(path, None, f"cannot be read: {error.strerror}. Check the path.") from None


def _undecodable(error: UnicodeDecodeError, path: Path, lines_before: int) -> InputError:
    line = lines_before + 1 + error.object.count(b"\n", 0, error.start)
    return InputError(path, f"line {line}", "the text is not in UTF-8 or UTF-16. Save the file as UTF-8.")


def _check_text(text: str, path: Path, first_line: int) -> None:
    if text.startswith("```"):
        raise InputError(path, f"line {first_line}", "this is a Markdown code fence. Remove the lines with ```.")
    if text.startswith(LFS_POINTER):
        raise InputError(path, None, "this is a Git LFS pointer, not the file itself. Run `git lfs pull`.")


class _DuplicateKeyError(Exception):
    pass


def _duplicate(key: str) -> str:
    return f"duplicate key {key!r}. Remove one of the two."


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise _DuplicateKeyError(key)
            seen.add(key)
    return value


_JSON = json.JSONDecoder(object_pairs_hook=_unique)
_JSON_TOKEN = re.compile(r'("(?:[^"\\]|\\.)*+")(\s*:)?|[{}]')


def _line_of_duplicate(text: str) -> int:
    """Find the line of a duplicate key.

    The decoder does not say where it was, and objects end innermost first, so follow it that far.
    """
    objects: list[tuple[set[str], list[int]]] = []
    for token in _JSON_TOKEN.finditer(text):
        if token[0] == "{":
            objects.append((set(), []))
        elif token[0] == "}":
            if repeats := objects.pop()[1]:
                return text.count("\n", 0, repeats[0]) + 1
        elif token[2]:
            keys, repeats = objects[-1]
            if (key := json.loads(token[1])) in keys:
                repeats.append(token.start())
            keys.add(key)
    return 1


def _json_hint(error: json.JSONDecodeError, one_line: bool) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not error.doc.strip():
        return "the file is empty. Restore or delete it."
    if error.doc[error.pos : error.pos + 1] == _NO_BREAK_SPACE:
        return _NO_BREAK_HINT
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this comment."
    if "trailing comma" in error.msg or (before.endswith(",") and after[:1] in ("]", "}")) or after == ",":
        return "there is a trailing comma. Remove it."
    if not after or error.msg.startswith("Unterminated"):
        if one_line:
            return "the line ends in the middle of a value. Put each object whole on one line."
        return "the text ends in the middle of a value. Was the file cut short?"
    if error.msg.startswith("Expecting ','"):
        return "a comma is missing before this. Add one at the end of the previous value."
    if after[0] in "'\u2018\u2019\u201c\u201d":
        return 'JSON needs straight double quotes. Write " here.'
    if "escape" in error.msg:
        return "a backslash starts an escape. In a path, write / or \\\\."
    if error.msg == "Extra data":
        return "more follows the first value. " + ("Put one object on each line." if one_line else "Is this JSONL?")
    return f"{error.msg.removesuffix(' at').lower()}, but found {after[:12]!r}. Correct that place."


def _yaml_hint(error: yaml.MarkedYAMLError) -> str:
    problem = error.problem or ""
    if "'\\t'" in problem:
        return "it is indented with a tab. Use spaces."
    if "escape" in problem or "hexadecimal" in problem:
        return _BACKSLASH_HINT
    if "another document" in problem:
        return "there is a second document. Keep one in each file."
    return f"{problem}. Check the indentation, quotes and brackets there."


def _toml_hint(problem: str) -> str:
    if "overwrite" in problem or "twice" in problem or "Duplicate" in problem:
        return "That is a duplicate key: remove one."
    if "Unescaped" in problem or "hex value" in problem:
        return f"Note that {_BACKSLASH_HINT}"
    return "Correct that place."


def _check_nesting(value: Any, path: Path, place: str | None) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return
    raise InputError(path, place, _TOO_DEEP)


def _check_yaml(node: yaml.Node, path: Path, sizes: dict[tuple[int, int], int], depth: int) -> int:
    """Refuse duplicate keys and alias bombs before anything is built; return the expanded size."""
    if (id(node), depth) in sizes:  # an alias may put the same node deeper
        return sizes[id(node), depth]
    place = f"line {node.start_mark.line + 1}"
    if depth > MAX_NESTING:  # an alias that holds itself ends here too
        raise InputError(path, place, _TOO_DEEP)
    children: list[yaml.Node] = node.value if isinstance(node, yaml.SequenceNode) else []
    if isinstance(node, yaml.MappingNode):
        keys: set[str] = set()
        for key, value in node.value:
            children += [key, value]
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    raise InputError(path, f"line {key.start_mark.line + 1}", _duplicate(key.value))
                keys.add(key.value)
    size = 1 + (len(node.value) // _CHARACTERS_PER_VALUE if isinstance(node, yaml.ScalarNode) else 0)
    for child in children:
        size += _check_yaml(child, path, sizes, depth + 1)
        if size > MAX_YAML_VALUES:
            raise InputError(path, place, f"aliases expand to more than {MAX_YAML_VALUES:,} values. Use fewer.")
    sizes[id(node), depth] = size
    return size
