"""Solutions in CUDA, compiled with nvcc. Simulated CUDA builds and loads them, and only a real GPU launches them."""

import importlib.util
import os

import pytest
import torch
from kernel_files import entry, solution

CUDA = ("--energybench-device=cuda", "--energybench-meter=auto")
is_simulated = "NVML_RIG" in os.environ

KERNEL = """
    __global__ void twice(const float* x, float* y, long n) {
        long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
        if (i < n) y[i] = 2 * x[i];
    }
    void launch(const void* x, void* y, long n, void* stream) {
        twice<<<(n + 255) / 256, 256, 0, (cudaStream_t)stream>>>((const float*)x, (float*)y, n);
    }
"""
BOUND = {
    "tvm-ffi": """
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/extra/c_env_api.h>
        #include <tvm/ffi/function.h>
        void launch(const void* x, void* y, long n, void* stream);
        void run(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
            launch(x.data_ptr(), y.data_ptr(), x.numel(), TVMFFIEnvGetStream(kDLCUDA, x.device().device_id));
        }
        void off_stream(tvm::ffi::TensorView x, tvm::ffi::TensorView y) {
            launch(x.data_ptr(), y.data_ptr(), x.numel(), nullptr);
        }
        TVM_FFI_DLL_EXPORT_TYPED_FUNC(run, run);
        TVM_FFI_DLL_EXPORT_TYPED_FUNC(off_stream, off_stream);
    """,
    "torch": """
        #include <c10/cuda/CUDAStream.h>
        #include <torch/csrc/utils/pybind.h>
        void launch(const void* x, void* y, long n, void* stream);
        void run(at::Tensor x, at::Tensor y) {
            launch(x.data_ptr(), y.data_ptr(), x.numel(), c10::cuda::getCurrentCUDAStream().stream());
        }
        void off_stream(at::Tensor x, at::Tensor y) { launch(x.data_ptr(), y.data_ptr(), x.numel(), nullptr); }
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run).def("off_stream", &off_stream); }
    """,
}
# A simulated card's memory is the host's, so this launcher does the kernel's work itself.
ON_THE_HOST = """
    #include <stdexcept>
    #include <cublas_v2.h>
    #include <cudnn.h>
    static_assert(__CUDA_ARCH_LIST__ == 900);
    void launch(const void* x, void* y, long n, void* stream) {
        cudaStreamCaptureStatus status;
        cudaStreamIsCapturing((cudaStream_t)stream, &status);
        if (status == cudaStreamCaptureStatusActive) throw std::runtime_error("it was given the capturing stream");
        if (cudnnGetVersion() != CUDNN_VERSION) throw std::runtime_error("the header is another cuDNN's");
        cudaDeviceSynchronize();
        while (n--) ((float*)y)[n] = 2 * ((const float*)x)[n];
    }
"""


def write(repo, name, binding="tvm-ffi", function="run", kernel=KERNEL, **spec):
    spec = {"language": "cuda", "binding": binding, "entry_point": f"main.cpp::{function}", **spec}
    made = solution(name, "", [("main.cpp", BOUND[binding]), ("kernel.cu", kernel)], **spec)
    repo.write(f"{name}.json", made | {"sources": made["sources"][1 : 3 if kernel else 2]})


def skip_without_toolchain(run, name):
    if run.outcome(name) == "skipped":
        pytest.skip(run.text(name))


@pytest.mark.gpu
@pytest.mark.skipif(is_simulated, reason="simulated CUDA launches no compiled kernel")
@pytest.mark.parametrize("binding", BOUND)
def test_a_cuda_solution_is_checked_and_graphed_unless_it_leaves_the_stream(repo, monkeypatch, tmp_path, binding):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    repo.simple("", entry(4096), width=1024)
    write(repo, "on_stream", binding)
    write(repo, "off_stream", binding, "off_stream")
    run = repo.measure(*CUDA, "--energybench-max-time=2", "-k", "_stream")
    skip_without_toolchain(run, "on_stream")
    run.assert_passed(2)
    assert run.record("on_stream")["details"]["correctness"] == "checked"
    assert [run.record(name)["method"]["launch"] for name in ("on_stream", "off_stream")] == ["graph", "loop"]


@pytest.mark.simulated_cuda
@pytest.mark.skipif(not (is_simulated and torch.version.cuda), reason="needs simulated CUDA: run `python dev.py cuda`")
@pytest.mark.skipif(not importlib.util.find_spec("tvm_ffi"), reason="needs the `compiled` extra")
def test_cuda_is_built_for_the_card_with_pips_libraries_and_gets_torchs_stream(repo, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUTLASS_DIR", str(tmp_path))
    write(repo.simple(), "mine", kernel=ON_THE_HOST)
    write(repo, "cutlass", kernel="#include <cute/tensor.hpp>")
    write(repo, "for_a_cpu", language="cpp", target_hardware=["CPU"], kernel="")
    run = repo.measure(*CUDA, "--energybench-launch=graph", "-k", "not reference")
    skip_without_toolchain(run, "mine")
    run.assert_failed("mine", "cannot be replayed in a CUDA graph: it was given the capturing stream")
    run.assert_failed("cutlass", "headers of CUTLASS", "CUTLASS_DIR", outcome="skipped")
    run.assert_failed("for_a_cpu", "--energybench-device=cpu", outcome="skipped")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    repo.check(CUDA[0], "-k", "mine").assert_failed("mine", "Install the CUDA Toolkit", outcome="skipped")
