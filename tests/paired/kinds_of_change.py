"""Small operators whose work depends on one thing of each kind, and a project made of them.

In each text, NAME stands for the operator's name, and `<<before|after>>` for what the change alters. A file that is
empty on one side is absent there. Every operator's `run` returns its amount of work, and its test logs that.
"""

import random
import re
import textwrap

TRITON = "import torch, triton, triton.language as tl\n"
LAUNCH = "def run(**_):\n    out = torch.zeros(1)\n    {}[(1,)](out{})\n    return out.item()\n"
KERNEL = "@triton.jit\ndef kernel(out):\n    tl.store(out, {})\n"

# By kind: the operator's module, or its files.
KINDS = {
    "body": "def run(): return <<2|3>>",
    "helper": "def helper(): return <<2|3>>\ndef run(): return helper()",
    "default": "def run(size=<<2|3>>): return size",
    "default_from_constant": "SIZE = <<2|3>>\ndef run(size=SIZE): return size",
    "constant": "SIZE = <<2|3>>\ndef run(): return SIZE",
    "derived_constant": "HALF = <<1|2>>\nSIZE = HALF * 2\ndef run(): return SIZE",
    "computed_on_import": "def size(): return <<2|3>>\nSIZE = size()\ndef run(): return SIZE",
    "conditional_constant": "import sys\nif sys.maxsize <<>|<>> 0:\n    SIZE = 2\nelse:\n    SIZE = 3\n"
    "def run(): return SIZE",
    "order_of_statements": "<<SIZE = 3\nSIZE = 2|SIZE = 2\nSIZE = 3>>\ndef run(): return SIZE",
    "imported_constant": {
        "ops/NAME_sizes.py": "SIZE = <<2|3>>",
        "ops/NAME.py": "from .NAME_sizes import SIZE as N\ndef run(): return N",
    },
    "starred_constant": {
        "ops/NAME_sizes.py": "SIZE = <<2|3>>",
        "ops/NAME.py": "from .NAME_sizes import *\ndef run(): return SIZE",
    },
    "constant_by_getattr": {
        "ops/NAME_sizes.py": "SIZE_A = <<2|3>>",
        "ops/NAME.py": "from . import NAME_sizes\ndef run(): return getattr(NAME_sizes, 'SIZE_' + 'a'.upper())",
    },
    "list_extended_elsewhere": {
        "ops/NAME_sizes.py": "SIZES = [1]",
        "ops/NAME_more.py": "from .NAME_sizes import SIZES\nSIZES += [<<2|3>>]",
        "ops/NAME.py": "from . import NAME_more, NAME_sizes\ndef run(): return sum(NAME_sizes.SIZES)",
    },
    "lazy_import": {
        "ops/NAME_sizes.py": "SIZE = <<2|3>>",
        "ops/NAME.py": "def run():\n    from .NAME_sizes import SIZE\n    return SIZE",
    },
    "other_import": {
        "ops/NAME_sizes.py": "def two(): return 2\ndef three(): return 3",
        "ops/NAME.py": "from .NAME_sizes import <<two|three>> as size\ndef run(): return size()",
    },
    "removed_module": {
        "ops/NAME_fast.py": "<<SIZE = 2|>>",
        "ops/NAME.py": "def run():\n    try:\n        from .NAME_fast import SIZE\n    except ImportError:\n"
        "        SIZE = 3\n"
        "    return SIZE",
    },
    "removed_shadow": "<<def abs(x): return 2\n|>>def run(): return abs(-3)",
    "decorator_argument": "def times(n): return lambda f: lambda: n * f()\n@times(<<2|3>>)\ndef run(): return 1",
    "decorator_added": "def twice(f): return lambda: 2 * f()\n<<|@twice\n>>def run(): return 1",
    "decorator_body": "def more(f):\n    def call(): return <<2|3>> * f()\n    return call\n@more\ndef run(): return 1",
    "registration_removed": "TABLE = {}\ndef register(f):\n    TABLE['op'] = f\n    return f\n<<@register\n|>>"
    "def fast(): return 2\ndef run(): return TABLE.get('op', lambda: 3)()",
    "class_attribute": "class Op:\n    SIZE = <<2|3>>\nOP = Op()\ndef run(): return OP.SIZE",
    "inherited_attribute": "class A:\n    SIZE = <<2|3>>\nclass B(A): pass\ndef run(): return B().SIZE",
    "dataclass_field": "import dataclasses\n@dataclasses.dataclass\nclass Op:\n    size: int = <<2|3>>\n"
    "def run(): return Op().size",
    "method": "class Op:\n    def __call__(self): return <<2|3>>\nrun = Op()",
    "override_removed": "class A:\n    def size(self): return 3\nclass B(A):\n    <<def size(self): return 2|pass>>\n"
    "run = B().size",
    "lambda_in_a_table": "TABLE = {'op': lambda: <<2|3>>}\ndef run(): return TABLE['op']()",
    "late_branch": "def rare(): return <<2|3>>\ndef run(call=0): return rare() if call > 10**9 else 1\n"
    "def logged(): return run(10**10)",
    "thread": "from concurrent.futures import ThreadPoolExecutor\nTABLE = [lambda: <<2|3>>]\n"
    "def run():\n    with ThreadPoolExecutor() as pool: return pool.submit(TABLE[0]).result()",
    "lru_cache": "import functools\nTABLE = [lambda: <<2|3>>]\n@functools.cache\ndef run(): return TABLE[0]()",
    "cache_in_a_dict": "CACHE, TABLE = {}, [lambda: <<2|3>>]\ndef run():\n    if not CACHE: CACHE[0] = TABLE[0]()\n"
    "    return CACHE[0]",
    "cache_warmed_on_import": "import functools\n@functools.cache\ndef size(): return <<2|3>>\nWARM = size()\n"
    "TABLE = [size]\ndef run(): return TABLE[0]()",
    "left_by_an_earlier_test": {
        "ops/NAME.py": "STATE = {}\ndef size(): return <<2|3>>\ndef run(): return STATE.get('size', 1)",
        "test_a_NAME.py": "from ops import NAME as op\ndef test_fills_NAME(energybench):\n"
        "    op.STATE['size'] = op.size()\n    energybench(sum, range(99))",
    },
    "left_by_a_thread": {
        "ops/NAME.py": "STATE, TABLE = {}, [lambda: <<2|3>>]\ndef fill(): STATE['size'] = TABLE[0]()\n"
        "def run(): return STATE.get('size', 1)",
        "test_a_NAME.py": "import threading\nfrom ops import NAME as op\ndef test_fills_NAME(energybench):\n"
        "    (thread := threading.Thread(target=op.fill)).start()\n    thread.join()\n    energybench(sum, range(99))",
    },
    "data_file": {
        "ops/NAME.txt": "<<2|3>>",
        "ops/NAME.py": "import pathlib\ndef run(): return int(pathlib.Path(__file__[:-2] + 'txt').read_text())",
    },
    "data_on_import": {
        "ops/NAME.txt": "<<2|3>>",
        "ops/NAME.py": "import pathlib\nSIZE = int(pathlib.Path(__file__[:-2] + 'txt').read_text())\n"
        "def run(): return SIZE",
    },
    "data_read_natively": {
        "ops/NAME.txt": "<<2|3>>",
        "ops/NAME.py": "import ctypes, functools, os\n@functools.cache\ndef run():\n"
        "    with open(ctypes.CDLL(None).open(os.fsencode(__file__[:-2] + 'txt'), 0)) as file: return int(file.read())",
    },
    "data_removed": {
        "ops/NAME.txt": "<<2|>>",
        "ops/NAME.py": "import os\ndef run(): return 2 if os.path.exists(__file__[:-2] + 'txt') else 3",
    },
    "folder_listed": {
        "ops/NAME_data/a.txt": "a",
        "ops/NAME_data/b.txt": "<<|b>>",
        "ops/NAME.py": "import os\ndef run(): return len(os.listdir(__file__[:-3] + '_data'))",
    },
    "source_run_by_exec": {
        "ops/NAME_text.py": "SIZE = <<2|3>>",
        "ops/NAME.py": "def run():\n    names = {}\n    with open(__file__[:-3] + '_text.py') as file:\n"
        "        exec(file.read(), names)\n    return names['SIZE']",
    },
    "fixture": {
        "NAME_tests/conftest.py": "import pytest\n@pytest.fixture(scope='session')\ndef size(): return <<2|3>>",
        "NAME_tests/test_NAME.py": "from log import measured\n"
        "def test_one_NAME(energybench, size): measured(energybench, lambda: size)\n"
        "def test_two_NAME(energybench, size): measured(energybench, lambda: size)",
    },
    "autouse_fixture_removed": {
        "test_NAME.py": "import os, pytest\nfrom log import measured\n"
        "<<@pytest.fixture(autouse=True)\ndef small(monkeypatch): monkeypatch.setenv('SIZE', '2')\n|>>"
        "def test_NAME(energybench): measured(energybench, lambda: int(os.environ.get('SIZE', 3)))",
    },
    "parameter": {
        "test_NAME.py": "import pytest\nfrom log import measured\nSIZES = [<<2|3>>]\n"
        "@pytest.mark.parametrize('size', SIZES, ids=['usual'])\n"
        "def test_NAME(energybench, size): measured(energybench, lambda: size)",
    },
}
WITH_TORCH = {
    "dataset_entry": {
        "NAME_tests/__init__.py": "# so that two conftest.py files can be told apart",
        "NAME_tests/conftest.py": "from log import log\nfrom pytest_energybench import kernel\n@kernel('NAME')\n"
        "def NAME(x, k):\n    log(k)\n    return x + k",
        "NAME_tests/NAME.json": '{"name": "NAME", "workload": "NAME", "environment": {"device": "cpu", "libs": {}}, '
        '"entries": [{"axes": {"n": 64}, "uuid": "one", '
        '"inputs": {"x": {"format": "random"}, "k": {"format": "scalar", "value": <<2|3>>}}}]}',
        "NAME_tests/NAME.definition.json": '{"name": "NAME", "op_type": "add", "axes": {"n": {"type": "var"}}, '
        '"inputs": {"x": {"shape": ["n"], "dtype": "float32"}, "k": {"shape": null, "dtype": "int32"}}, '
        '"outputs": {"y": {"shape": ["n"], "dtype": "float32"}}, '
        '"reference": "def run(x, k): return x + k"}',
    },
    "backward_pass": "import torch\nclass Op(torch.autograd.Function):\n    @staticmethod\n"
    "    def forward(ctx, x): return x + 1\n"
    "    @staticmethod\n    def backward(ctx, g): return g * <<2|3>>\n"
    "def run():\n    x = torch.ones((), requires_grad=True)\n    return torch.autograd.grad(Op.apply(x), x)[0].item()",
    "torchscript": "import torch\ndef size() -> int:\n    return <<2|3>>\n@torch.jit.script\ndef scripted() -> int:\n"
    "    return size()\nTABLE = [scripted]\ndef run(): return TABLE[0]()",
}
WITH_TRITON = {
    "triton_kernel": TRITON + KERNEL.format("<<2|3>>") + LAUNCH.format("kernel", ""),
    "triton_helper": f"{TRITON}@triton.jit\ndef helper():\n    return <<2|3>>\n"
    f"{KERNEL.format('helper()')}TABLE = [kernel]\n" + LAUNCH.format("TABLE[0]", ""),
    "triton_constant": f"{TRITON}SIZE = tl.constexpr(<<2|3>>)\n{KERNEL.format('SIZE')}{LAUNCH.format('kernel', '')}",
    "triton_configuration": f"{TRITON}@triton.autotune([triton.Config({{'N': <<2|3>>}})], key=[])\n@triton.jit\n"
    f"def kernel(out, N: tl.constexpr):\n    tl.store(out, N)\n{LAUNCH.format('kernel', '')}",
}
LOG = """
import os

def log(amount):
    if path := os.environ.get("WORK_LOG"):
        with open(path, "a") as file:
            print(os.environ["PYTEST_CURRENT_TEST"].split()[0], amount, file=file)

def measured(energybench, run, logged=None):
    energybench(lambda: sum(range(int(2000 * run()))))
    if "WORK_LOG" in os.environ:
        log((logged or run)())
"""
# How a test may come by its operator, and what its file has first.
WAYS = [
    ("import ops", "ops.NAME.run"),
    ("import ops", "getattr(ops, 'run_' + 'NAME')"),
    ("from ops import run_NAME as run", "run"),
    ("import importlib", "importlib.import_module('ops.NAME').run"),
    ("import functools, ops\nBOUND = functools.partial(ops.run_NAME)", "BOUND"),
]


def files_of(kinds, changed, seed=0):
    """The project's files. `kinds` has each operator's kind by its name, and those in `changed` are as after."""
    files, exports = {"log.py": textwrap.dedent(LOG), "conftest.py": ""}, []
    for name, kind in kinds.items():
        texts = (KINDS | WITH_TORCH | WITH_TRITON)[kind]
        texts = {"ops/NAME.py": texts} if isinstance(texts, str) else dict(texts)
        if "ops/NAME.py" in texts:
            exports.append(f"from .{name} import run as run_{name}\n")
            head, run = random.Random(f"{seed} {name}").choice(WAYS)
            logged = ", __import__('ops').NAME.__dict__['logged']" if "def logged" in texts["ops/NAME.py"] else ""
            tests = (
                f"def test_{one}_NAME(energybench): measured(energybench, {run}{logged})" for one in ("one", "two")
            )
            texts["test_b_NAME.py"] = "\n".join([head, "from log import measured", *tests])
        for path, text in texts.items():
            side = r"\2" if name in changed else r"\1"
            if text := re.sub(r"<<(.*?)\|(.*?)>>(?!>)", side, text, flags=re.DOTALL).replace("NAME", name):
                files[path.replace("NAME", name)] = text
    return files | {"ops/__init__.py": "".join(exports)}


def write(folder, files, in_place_of=()):
    for path in in_place_of:
        (folder / path).unlink()
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
