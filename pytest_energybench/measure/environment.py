"""The switches of this process that bear on energy, so that a comparison can say which differ."""

from __future__ import annotations

import os

from pytest_energybench import torch_state

# Only these are stored, as any other variable may hold a secret.
_VARIABLES = (
    *("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
    *("CUDA_LAUNCH_BLOCKING", "CUDA_MODULE_LOADING", "CUDA_DEVICE_MAX_CONNECTIONS", "CUBLAS_WORKSPACE_CONFIG"),
    *("NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "TORCH_BLAS_PREFER_CUBLASLT"),
    *("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_NO_CUDA_MEMORY_CACHING"),
    *("TORCH_COMPILE_DISABLE", "TORCHDYNAMO_DISABLE", "TORCHINDUCTOR_MAX_AUTOTUNE", "TRITON_INTERPRET"),
    "VLLM_ATTENTION_BACKEND",
)


def switches() -> dict[str, str]:
    return {f"env.{name}": os.environ[name] for name in _VARIABLES if name in os.environ} | torch_state.switches()
