"""Any input gives a valid result or one of our own errors."""

import contextlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_files import RANDOM, dataset, definition, entry, file, scalar, solution, tensor

from pytest_energybench.errors import EnergybenchError
from pytest_energybench.kernels.formats.cases import cases_of
from pytest_energybench.kernels.formats.catalog import Catalog, file_kind
from pytest_energybench.kernels.formats.expressions import ExpressionError, parse
from pytest_energybench.kernels.formats.locations import Locator
from pytest_energybench.kernels.formats.workloads import Descriptor, read_dataset, read_lines
from pytest_energybench.kernels.inputs import load

quick = settings(derandomize=True, max_examples=300, deadline=None)
ENTRY = {**entry(x=file("x"), z=RANDOM, s={"type": "scalar", "value": 1}), "uuid": "u", "tolerance": {"max_atol": 1}}
FILES = {
    "op.json": definition(
        axes={"n": {"type": "var"}, "d": {"type": "const", "value": 8}, "e": {"type": "expr", "expression": "d // n"}},
        inputs={"x": tensor("n", "d"), "z": tensor("e", "2"), "s": scalar("int32")},
        constraints=["n < d"],
    ),
    "data.json": dataset(ENTRY, entry(x=RANDOM, z=RANDOM)),
    "trace.jsonl": {"definition": "op", "workload": ENTRY},
    "solution.json": solution("mine", "def run(x): ..."),
}
WORDS = st.sampled_from(
    ["", " ", "n", "d", "x", "4", "²", "var", "expr", "scalar", "random", "a/b", "\0", "\ud800", "~/"]
)
LEAVES = st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | WORDS | st.text(max_size=5)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2), max_leaves=3
)


def places(value, trail=()):
    for step in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*trail, step)
        yield from places(value[step], (*trail, step))


@settings(quick, max_examples=400)
@given(
    st.sampled_from([place for place in places(FILES) if len(place) > 1]),
    st.sampled_from(["set", "drop", "rename"]),
    VALUES,
)
def test_a_file_with_any_one_change_is_read_or_refused(tmp_path_factory, place, change, value):
    folder = tmp_path_factory.getbasetemp() / "changed"
    folder.mkdir(exist_ok=True)
    files = parent = json.loads(json.dumps(FILES))
    for step in place[:-1]:
        parent = parent[step]
    old = parent.pop(place[-1])
    if change != "drop" and isinstance(parent, list):
        parent.append(value)
    elif change != "drop":
        parent.update({place[-1]: value} if change == "set" else {str(value): old})
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    catalog = Catalog(folder)
    with contextlib.suppress(EnergybenchError):
        listed = read_lines(folder / place[0]) if place[0] == "trace.jsonl" else read_dataset(folder / "data.json")
        cases = cases_of(listed, lambda name: None, catalog, Locator(folder), warn=print)
        assert len({case.id for case in cases}) == len(listed)
        for case in cases:
            assert all(type(size) is int and size >= 0 for size in case.axes.values())
            assert not case.workload.definition or case.workload.definition.bytes_for(case.axes) >= 0
        for (path,) in catalog.find_solutions("op", folder / "op.json", folder / "data.json").values():
            assert catalog.solution(path).sources
        Locator(folder).locate(str(value), [folder])


@quick
@given(st.sampled_from(list(FILES)), st.integers(0, 600), st.integers(0, 600), st.binary(max_size=4))
def test_recognising_a_damaged_file_never_raises(tmp_path_factory, name, start, end, patch):
    content = json.dumps(FILES[name]).encode()
    (path := tmp_path_factory.getbasetemp() / name).write_bytes(content[:start] + patch + content[end:])
    assert (seen := file_kind(path)) is None or seen.kind in ("dataset", "definition", "solution", "lines")


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@settings(quick, max_examples=100)
@given(
    st.sampled_from(["safetensors", "numpy_npy", "pytorch_pt"]),
    st.sampled_from([b"", b"PK", b"\x93NUMPY", b"\x80"]),
    st.binary(),
)
def test_a_tensor_file_of_any_bytes_is_refused(tmp_path_factory, kind, magic, content):
    (path := tmp_path_factory.getbasetemp() / "tensor").write_bytes(magic + content)
    with pytest.raises(EnergybenchError, match="tensor: "):
        load(path, Descriptor(format=kind, path="tensor"), "x", None)


OPERATORS = st.sampled_from(["+", "-", "*", "//", "%", "<", "<=", "==", "!="])
ARITHMETIC = st.recursive(
    st.sampled_from(["m", "n", "0", "1", "7"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, OPERATORS, inner)
        | st.builds("({} < {} <= {})".format, inner, inner, inner)
        | st.builds("max({}, -{})".format, inner, inner)
    ),
    max_leaves=8,
)


@quick
@given(ARITHMETIC, st.integers(0, 99), st.integers(0, 99))
def test_expressions_mean_what_they_do_in_python(text, m, n):
    try:
        expected = eval(text, {"m": m, "n": n})
    except ZeroDivisionError:
        return
    with contextlib.suppress(ExpressionError):  # Python stops a chain early, and may so miss a division by zero
        assert parse(text).evaluate({"m": m, "n": n}) == expected


@quick
@given(
    st.lists(
        st.sampled_from([*"nt()[].,-*<:9", "**", "shape", "item", "max", " if ", " in ", "1e999", "'a'"]), max_size=9
    )
)
def test_any_expression_has_a_verdict_or_our_error(parts):
    with contextlib.suppress(ExpressionError):
        assert parse("".join(parts)).holds({"n": 3, "t": torch.ones(2)}) in (True, False)


@pytest.mark.parametrize(
    "text",
    [
        "n.__class__",
        "open('f')",
        "[n for n in t]",
        "(lambda: 1)()",
        "t.numpy()",
        "9**9**9**9",
        "[1] * 10**12",
        "1 << 10**12",
        "-" * 900 + "1",
        "1" * 2000,
    ],
)
def test_an_expression_can_neither_run_code_nor_run_away(text):
    with pytest.raises(ExpressionError):
        parse(text).holds({"n": 3, "t": torch.ones(2)})


def test_constraints_may_look_into_tensors():
    values = {"n": 4, "t": torch.tensor([0, 1, 4])}
    true = [
        "t[-1].item() == n",
        "t.shape[0] == len(t) == 3",
        "t[1:] >= t[:-1]",
        "0 <= t <= n",
        "t.max() == n and t.dim()",
    ]
    assert [parse(text).holds(values) for text in [*true, "t > 0"]] == [True] * len(true) + [False]
