"""Solutions in C++, built and run on the CPU, and what is said of those that cannot be."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from kernel_files import RANDOM, dataset, entry, scalar, solution, tensor

needs_toolchain = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++") or not importlib.util.find_spec("tvm_ffi"),
    reason="needs Linux, a C++ compiler and the `compiled` extra",
)
DOCS = Path(__file__).parents[2] / "docs"
UNMEASURED = ("--energybench", "--energybench-device=cpu", "--benchmark-disable")

# TVM-FFI's plain C interface, which compiles in a fraction of the time. The static is shared unless it is hidden.
PLAIN = """
    #include <tvm/ffi/c_api.h>
    inline float& factor() { static float value = FACTOR; return value; }
    static DLTensor* tensor(const TVMFFIAny& any) {
        return any.type_index == kTVMFFITensor ? TVMFFITensorGetDLTensorPtr(any.v_obj) : (DLTensor*)any.v_ptr;
    }
    extern "C" int __tvm_ffi_run(void*, const TVMFFIAny* args, int32_t, TVMFFIAny*) {
        DLTensor *x = tensor(args[0]), *y = tensor(args[1]);
        for (int64_t i = 0; i < x->shape[0] * x->shape[1]; ++i) ((float*)y->data)[i] = ((float*)x->data)[i] * factor();
        return 0;
    }
"""
TWICE = "#define FACTOR 2\n" + PLAIN
LOOP = "void scale(const float* x, float by, float* y, long n) { while (n--) y[n] = x[n] * by; }"
HEADER = "void scale(const float* x, float by, float* y, long n);"
TVM_FFI = """
    #include <tvm/ffi/container/tensor.h>
    #include <tvm/ffi/container/tuple.h>
    #include <tvm/ffi/extra/c_env_api.h>
    #include <tvm/ffi/function.h>
    #include "lib/scale.h"
    using namespace tvm::ffi;
    void writes(TensorView x, double by, TensorView y) {
        scale((float*)x.data_ptr(), by, (float*)y.data_ptr(), x.numel());
    }
    Tensor returns(TensorView x, double by) {
        Tensor y = Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, x.shape(), x.dtype(), x.device());
        writes(x, by, y);
        return y;
    }
    Tuple<Tensor> lists(TensorView x, double by) { return Tuple<Tensor>(returns(x, by)); }
    void refuses(TensorView, double, TensorView) { TVM_FFI_THROW(ValueError) << "the rows are too short"; }
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(writes, writes);
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(returns, returns);
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(lists, lists);
    TVM_FFI_DLL_EXPORT_TYPED_FUNC(refuses, refuses);
"""
TORCH = """
    #include <torch/csrc/utils/pybind.h>
    #include "lib/scale.h"
    void writes(at::Tensor x, double by, at::Tensor y) {
        scale(x.data_ptr<float>(), by, y.data_ptr<float>(), x.numel());
    }
    at::Tensor returns(at::Tensor x, double by) { return x.mul(by); }
    std::vector<at::Tensor> lists(at::Tensor x, double by, bool) { return {returns(x, by)}; }
    void refuses(at::Tensor, double, at::Tensor) { TORCH_CHECK(false, "the rows are too short"); }
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
        m.def("writes", &writes).def("returns", &returns).def("refuses", &refuses);
        m.def("lists", &lists, py::arg("in"), py::arg("by"), py::arg("unused") = true);
    }
"""
LATE_WORKER = """
import os, pathlib, time
while os.environ.get("PYTEST_XDIST_WORKER") == "gw1":  # it starts only once the other has built everything
    if any(pathlib.Path(os.environ["XDG_CACHE_HOME"]).rglob("failure.log")):
        break
    time.sleep(0.05)
"""


def cpp(name, source=TWICE, others=(), function="run", file="main.cpp", **spec):
    made = solution(name, source, others, **{"language": "cpp", "entry_point": f"{file}::{function}", **spec})
    made["sources"][0]["path"] = file
    return made


def write(repo, *solutions):
    for each in solutions:
        repo.write(f"{each['name']}.json", each)


def builds(output):
    """The Solutions whose builds were announced."""
    return [line.split("energybench: building ")[1].split()[0] for line in output.splitlines() if ": building " in line]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "pytest-energybench/builds"


@needs_toolchain
@pytest.mark.parametrize(("binding", "source"), [("tvm-ffi", TVM_FFI), ("torch", TORCH)], ids=["tvm-ffi", "torch"])
@pytest.mark.thorough
def test_cpp_is_built_once_checked_and_measured(repo, capsys, binding, source):
    repo.simple(body="x * by", inputs={"x": tensor("n", "d"), "by": scalar()})
    repo.write("data.json", dataset(entry(x=RANDOM, by={"type": "scalar", "value": 3})))
    others = [("lib/scale.h", HEADER), ("lib/scale.cc", LOOP)]
    write(
        repo,
        *(cpp(name, source, others, name) for name in ("writes", "returns", "lists", "refuses", "absent")),
        cpp("stated", source, others, "writes", binding=binding, destination_passing_style=True),
        cpp("dated", source, others, "writes", compile_options={"cflags": ["-std=c++14"]}),
        cpp("misstated", source, others, "returns", destination_passing_style=True),
    )
    first_generation = cpp("old", source, others, language="C++", entry_point="returns") | {"workload": "op"}
    del first_generation["definition"]
    write(repo, first_generation)

    run = repo.measure()
    output = capsys.readouterr().out
    assert len(builds(output)) == 1
    assert output.index(" was built in ") < output.index("data.json "), "before the first test"
    for name in ("writes", "returns", "lists", "stated", "dated", "old"):
        assert run.outcome(name) == "passed", run.text(name)
        assert run.record(name)["details"]["correctness"] == "checked"
        assert run.record(name)["metrics"]["energy"]["value"] > 0
    run.assert_failed("refuses", "the rows are too short")
    run.assert_failed("absent", "absent.json: line", "spec.entry_point", "exports no function 'absent'")
    run.assert_failed("misstated", "takes (arg0, arg1), but is called with (x, by, y)")


@needs_toolchain
def test_the_manuals_example_is_built_and_right(repo):
    def blocks(page, language):
        return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.S)

    files = (*blocks("kernels.md", "json"), blocks("kernel-files.md", "json")[-1], *blocks("kernel-files.md", "cpp"))
    for name, text in zip(("scale.json", "decode.json", "solution.json", "scale.cpp"), files, strict=True):
        repo.write(name, text)
    repo.check("-k", "in_cpp").assert_passed(2)


@needs_toolchain
def test_a_build_is_kept_until_what_decides_it_changes(repo, capsys, monkeypatch):
    def built(source=PLAIN, factor=2, outcome="passed"):
        write(repo, cpp("mine", source, compile_options={"cflags": [f"-DFACTOR={factor}"]}))
        assert repo.check().outcome("mine") == outcome
        return builds(capsys.readouterr().out)

    repo.simple()
    assert built() == ["mine"]
    assert built() == []
    assert built(factor=3, outcome="failed") == ["mine"]
    assert built(PLAIN + "// edited") == ["mine"]
    monkeypatch.setattr("tvm_ffi.__version__", "99.0")
    assert built() == ["mine"]


@needs_toolchain
@pytest.mark.parametrize("variable", ["CPATH", "CPLUS_INCLUDE_PATH"])
def test_a_build_is_kept_until_a_header_that_it_read_changes(repo, capsys, monkeypatch, variable):
    def built(factor, outcome="passed"):
        repo.write("my headers/inner.h", f"#define FACTOR {factor}\n")
        assert repo.check().outcome("mine") == outcome
        return builds(capsys.readouterr().out)

    monkeypatch.setenv(variable, str(repo.path / "my headers"))
    repo.write("my headers/outer.h", '#include "inner.h"\n')
    write(repo.simple(), cpp("mine", f"#include <outer.h>\n{PLAIN}"))
    assert [built(2), built(2), built(3, "failed"), built(2)] == [["mine"], [], ["mine"], []]


@needs_toolchain
def test_solutions_with_the_same_names_inside_stay_apart(repo):
    write(repo.simple(), cpp("a_wrong", TWICE.replace("FACTOR 2", "FACTOR 3")), cpp("b_right"))
    run = repo.check()
    run.assert_failed("a_wrong", "is wrong on its first call")
    assert run.outcome("b_right") == "passed"


@needs_toolchain
def test_a_build_that_fails_is_tried_once_and_fails_that_solution_alone(repo, capsys):
    repo.simple("", entry(4), entry(8))
    warnings = "".join(f"#warning noise {index}\n" for index in range(20))
    write(
        repo,
        cpp("good"),
        cpp("typo", warnings + "int first = undeclared;\n" + "int more = nope;\n" * 50),
        cpp("unlinked", compile_options={"ld_flags": "-lno_such_library"}),
        cpp("undefined", "void elsewhere(); int x = (elsewhere(), 0);"),
        cpp("crashes", "int x = (__builtin_trap(), 0);"),
    )
    run = repo.check()
    assert sorted(builds(capsys.readouterr().out)) == ["crashes", "good", "typo", "undefined", "unlinked"]
    expected = {
        "typo": "  main.cpp:21:13: error",
        "unlinked": "-lno_such",
        "undefined": "elsewhere",
        "crashes": "signal",
    }
    assert len(run.outcomes) == 12
    for item, text in run.texts.items():
        if (name := item.partition("[")[0]) not in expected:
            assert run.outcomes[item] == "passed"
            continue
        assert run.outcomes[item] == "failed"
        assert f"{name}.json: it does not build" in text
        assert expected[name] in text
        assert len(text.splitlines()) <= 14
        assert "-fPIC" not in text, "a command"
        assert ".py" not in text, "a traceback"
    repo.check("-k", "typo")
    assert builds(capsys.readouterr().out) == ["typo"], "the next run tries again"


@needs_toolchain
@pytest.mark.thorough
def test_workers_share_their_builds_and_their_failures(repo, monkeypatch):
    write(repo.simple("", entry(4), entry(8)), cpp("good"), cpp("typo", "int x = undeclared;"))
    repo.write("conftest.py", LATE_WORKER)
    # As in an environment that was not activated, on a machine with no ninja of its own.
    (tools := repo.path / "tools").mkdir()
    for name in ("c++", "as", "ld"):
        (tools / name).symlink_to(shutil.which(name))
    monkeypatch.setenv("PATH", str(tools))
    result = repo.pytester.runpytest_subprocess(*UNMEASURED, "-n2")
    result.assert_outcomes(passed=4, failed=2)
    assert sorted(builds(result.stderr.str())) == ["good", "typo"]


@needs_toolchain
def test_a_killed_build_does_not_hold_up_the_next(repo, cache, monkeypatch):
    write(repo.simple(), cpp("mine"))
    stall, stalled = repo.write("stall", ""), repo.path / "stalled"
    waits = f'[ "$1" = --version ] || {{ touch {stalled}; while [ -e {stall} ]; do sleep 0.05; done; }}'
    (compiler := repo.write("compiler", f'#!/bin/sh\n{waits}\nexec c++ "$@"\n')).chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with subprocess.Popen([sys.executable, "-m", "pytest", *UNMEASURED], start_new_session=True) as killed:
        while not stalled.exists():
            assert killed.poll() is None
            time.sleep(0.05)
        os.killpg(killed.pid, signal.SIGKILL)
    stall.unlink()
    assert list(cache.glob("*/draft-*"))
    repo.check().assert_passed(2)


@needs_toolchain
def test_a_cache_that_is_damaged_or_cannot_be_written_is_named(repo, cache, monkeypatch):
    write(repo.simple(), cpp("mine"))
    repo.check().assert_passed(2)
    shutil.copytree(cache, copy := repo.path / ".copy/pytest-energybench/builds")
    (library,) = copy.glob("*/*/*.so")
    library.write_text("")
    monkeypatch.setenv("XDG_CACHE_HOME", str(repo.path / ".copy"))
    repo.check().assert_failed("mine", "mine.json", "does not load", f"delete {library.parent}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(repo.path / "op.json"))
    repo.check().assert_failed("mine", "mine.json", "cannot be built in", "XDG_CACHE_HOME")


@needs_toolchain
def test_sources_may_lie_beside_the_solution(repo):
    repo.simple().write("main.cpp", TWICE)
    left_out, lost = cpp("left_out"), cpp("lost", file="lost.cpp")
    del left_out["sources"][0]["content"], lost["sources"][0]["content"]
    write(repo, left_out, lost, cpp("empty", "", languages=["cpp"], binding="tvm-ffi"))
    run = repo.check()
    assert run.outcome("left_out") == run.outcome("empty") == "passed"
    run.assert_failed("lost", "lost.json: line", "sources[0]", "there is no file", outcome="error")


@needs_toolchain
def test_a_missing_tool_skips_with_what_to_install(repo, monkeypatch):
    write(repo.simple(), cpp("mine"))
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")
        repo.check().assert_failed("mine", "no-such-compiler", "Install g++", outcome="skipped")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tvm_ffi", None)
        repo.check().assert_failed("mine", "pip install apache-tvm-ffi", "[compiled]", outcome="skipped")
    monkeypatch.setenv("CXX", shutil.which("c++"))
    monkeypatch.setenv("PATH", str(repo.path))
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(repo.path))
    repo.check().assert_failed("mine", "pip install ninja", outcome="skipped")


def test_what_cannot_be_built_here_says_why_and_builds_nothing(repo, cache, monkeypatch):
    repo.simple().write("packages/cudnn.py", "")
    monkeypatch.syspath_prepend(repo.path / "packages")
    for absent in ("cutlass", "cuda"):
        monkeypatch.setitem(sys.modules, absent, None)
    table = [
        (cpp("cuda", language="cuda"), "skipped", "needs a GPU"),
        (cpp("kernels", others=[("k.cu", "")]), "skipped", "needs a GPU"),
        (cpp("cutlass", languages=["cuda_cpp", "cutlass"]), "skipped", "needs a GPU"),
        (solution("cute", "", languages=["cute_dsl"]), "skipped", "pip install nvidia-cutlass-dsl"),
        (solution("tile", "", languages=["cutile"]), "skipped", "pip install cuda-tile"),
        (solution("front", "", languages=["cudnn_frontend"]), "skipped", "needs a GPU"),
        (cpp("unknown", language="cudaa"), "skipped", "Did you mean 'cuda'?"),
        (solution("steps", "", language="cpp", build_steps=["make"]), "skipped", "`build_steps`, which are not run"),
        (solution("wrapped", "def run(x): return x * 2", language="cpp"), "passed", ""),
        (solution("noted", "def run(x): return x * 2", dependencies=[{"torch": 2}], target_hardware=90), "passed", ""),
        (cpp("binding", binding="tvm"), "failed", "spec.binding: 'tvm' is no binding."),
        (cpp("header", file="main.h"), "failed", "sources: there is nothing to compile"),
        (cpp("options", compile_options={"cflag": []}), "error", "Did you mean 'cflags'?"),
    ]
    write(repo, *(each for each, _, _ in table))
    run = repo.check()
    for each, outcome, words in table:
        run.assert_failed(each["name"], words, outcome=outcome)
    assert not cache.exists()


@needs_toolchain
@pytest.mark.slow
def test_torch_extensions_of_one_name_stay_apart(repo):
    source = """
        #include <torch/extension.h>
        inline int& factor() { static int value = FACTOR; return value; }
        torch::Tensor run(torch::Tensor x) { return x * factor(); }
        PYBIND11_MODULE(benchmark_kernel, m) { m.def("run", &run); }
    """
    operators = source + 'TORCH_LIBRARY(mine, m) { m.def("run", &run); }'
    write(
        repo.simple(),
        cpp("a_wrong", operators.replace("FACTOR", "3")),
        cpp("b_right", source.replace("FACTOR", "2")),
        cpp("c_clashes", operators.replace("FACTOR", "2")),
    )
    run = repo.check()
    run.assert_failed("a_wrong", "is wrong on its first call")
    assert run.outcome("b_right") == "passed"
    run.assert_failed("c_clashes", "TORCH_LIBRARY(mine)", "Rename the namespace")
