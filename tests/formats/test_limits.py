"""Past each documented limit, a file is refused within a cap on memory and time."""

import json
import subprocess
import sys

import pytest

READ_UNDER_A_CAP = """
import json, os, resource, signal, sys
from pathlib import Path
from pytest_energybench.errors import EnergybenchError
from pytest_energybench.formats import text
from pytest_energybench.kernels.formats import cases, definition, expressions, workloads
from pytest_energybench.models.formats import prompt_files, sweep

def swept(path):
    cases.sweep_points(definition.read_definition(path), json.loads(path.read_text())["sweep"])

READERS = {
    "json": text.read_json,
    "config": sweep.read_config,
    "dataset": workloads.read_dataset,
    "prompts": lambda path: list(prompt_files.read_prompts(path)),
    "definition": lambda path: definition.read_definition(path).all_axes({"m": 9}),
    "swept": swept,
}
for line in sys.stdin:
    if not os.fork():  # so that the cases share the time of importing, and nothing else
        resource.setrlimit(resource.RLIMIT_AS, (448 * 2**20,) * 2)
        signal.alarm(60)
        path = Path(line.rstrip())
        try:
            READERS[path.stem](path)
        except (EnergybenchError, expressions.ExpressionError) as error:
            print(ascii(str(error)), flush=True)
            os._exit(0)
        os._exit(1)
    if status := os.wait()[1]:
        print("not refused: status", status, flush=True)
"""


@pytest.fixture(scope="module")
def refusal():
    command = [sys.executable, "-c", READ_UNDER_A_CAP]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as reader:

        def refuse(path):
            print(path, file=reader.stdin, flush=True)
            return reader.stdout.readline()

        yield refuse


def aliases(first, each, count):
    chain = "".join(f"  a{n + 1}: &a{n + 1} {each.replace('*', f'*a{n}')}\n" for n in range(count))
    return f"options:\n  a0: &a0 {first}\n{chain}sweep: {{extra_body.x: [*a{count}]}}"


def definition(expression="m", shape=(), **more):
    axes = {"m": {"type": "var"}, "n": {"type": "expr", "expression": expression}}
    return json.dumps({"name": "op", "axes": axes, "inputs": {"x": {"shape": shape}}, "outputs": {}, **more})


def written(make):
    return lambda path: path.write_text(make())


def zeros(size):
    def write(path):
        with path.open("wb") as file:
            file.write(b"[1, ")  # which settles the encoding
            file.truncate(size)

    return write


def config(**settings):
    return written(lambda: json.dumps(settings))


THOUSAND = list(range(1, 1001))
DEEP, BITS = "nested more than 64", "more than 256 bits"
CASES = {
    "json size": ("json.json", zeros(2**28 + 1), "the limit is 268,435,456"),
    "endless file": ("json.json", lambda path: path.symlink_to("/dev/zero"), "the limit of 268,435,456"),
    "memory": ("json.json", zeros(2**28), "not enough memory"),
    "yaml size": ("config.yaml", zeros(2**20 + 1), "the limit is 1,048,576"),
    "toml size": ("config.toml", zeros(2**20 + 1), "the limit is 1,048,576"),
    "line": ("prompts.jsonl", zeros(2**30), "longer than 67,108,864"),
    "json nesting": ("dataset.json", written(lambda: "[" * 10**6), DEEP),
    "yaml nesting": ("config.yaml", written(lambda: "[" * 10**6), DEEP),
    "toml nesting": ("config.toml", written(lambda: "a = " + "[" * 10**6), DEEP),
    "toml dots": ("config.toml", written(lambda: "a." * 400_000 + "a = 1"), DEEP),
    "sweep dots": ("config.json", config(sweep={"options" + ".a" * 3000: 1}), DEEP),
    "alias nesting": ("config.yaml", written(lambda: aliases(1, "[[[[[[[[*]]]]]]]]", 200)), DEEP),
    "aliases": ("config.yaml", written(lambda: aliases(1, "[*, *]", 40)), "more than 1,000,000 values"),
    "aliased text": ("config.yaml", written(lambda: aliases("x" * 50_000, "[*, *]", 16)), "more than 1,000,000 values"),
    "digits": ("config.yaml", written(lambda: "chat: 0x" + "f" * 9000), "thousands of digits"),
    "spaces": ("config.toml", written(lambda: " " * 300_000 + "\nn = 0"), "greater than or equal to 1"),
    "entries": ("dataset.json", config(entries=[{}] * 100_001), "the limit of 100,000"),
    "points": ("config.json", config(sweep={"n": THOUSAND, "batch_size": THOUSAND}), "the limit is 10,000"),
    "swept keys": ("config.json", config(sweep={f"options.{n}": 1 for n in range(40_000)}), "the limit of 100"),
    "synthetic": ("config.json", config(dataset="synthetic", n=10**9), "the limit is 100,000,000"),
    "kernel points": ("swept.json", written(lambda: definition(sweep={"m": [1] * 10_001})), "the limit is 10,000"),
    "dimensions": ("definition.json", written(lambda: definition(shape=["9" * 18] * 100_000)), "the limit is 64"),
    "power": ("definition.json", written(lambda: definition("m**m**m**m")), BITS),
    "powers": ("definition.json", written(lambda: definition("((m**256)**256)**256")), BITS),
    "shift": ("definition.json", written(lambda: definition("1 << m**12")), BITS),
    "repetition": ("definition.json", written(lambda: definition("len([1] * m**12)")), "not a list"),
    "long expression": ("definition.json", written(lambda: definition("m+" * 10**5 + "m")), "1,000 characters"),
    "deep expression": ("definition.json", written(lambda: definition("-" * 900 + "m")), "more than 50 deep"),
}


@pytest.mark.parametrize("case", CASES)
def test_past_a_limit_the_refusal_is_quick_and_clear(refusal, tmp_path, case):
    name, write, message = CASES[case]
    write(tmp_path / name)
    assert message in refusal(tmp_path / name)
