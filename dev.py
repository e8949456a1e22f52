"""Runs the examples or the tests on a fresh clone, in an environment that it makes and fills on first use.

python dev.py demo [pytest's arguments]    measure the examples in datasets/
python dev.py test [pytest's arguments]    run the tests, three at a time unless -n says otherwise
python dev.py test --all [arguments]       the same, with those marked `thorough`, as CI does
python dev.py lint                         ruff, strict mypy and the import layers
python dev.py setup                        only make .venv; setup-cuda only makes .venv-cuda
python dev.py cuda [pytest's arguments]    run the gpu tests and the demo on simulated CUDA (.venv-cuda, 6 GB)
python dev.py servers [arguments]          run the tests on real vLLM and Ollama (.venv-servers, 3 GB; setup-servers)
python dev.py bundle [PYTHON [MACHINE]]    pack the validation into .bundle, for an offline GPU host (3.12, x86_64)
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV, CUDA_VENV, BUNDLE = ROOT / ".venv", ROOT / ".venv-cuda", ROOT / ".bundle"
SERVERS_VENV = ROOT / ".venv-servers"
VLLM, OLLAMA = "vllm==0.28.0", "ollama=0.24.0=cpu*"  # tests/servers/vllm_ops is written for that vLLM
ONLY_FOR_A_GPU = "torch|nvidia|flashinfer|tilelang|quack|apache-tvm|humming|tokenspeed|fastsafetensors|pynv|nvtx"
PINS = {VENV: ("-c", ROOT / ".ci/constraints.txt"), CUDA_VENV: ("-r", ROOT / ".ci/cuda.txt")}
EXTRAS = {"demo": "models", "test": "test", "lint": "test,lint", "setup": "test,lint", "servers": "test"}
IN_PARALLEL = ("-n3", "--maxschedchunk=1")  # one test at a time keeps the order that tests/conftest.py sets
QUICK = ("-m", "not thorough")
DEMO = ("datasets", "--energybench", "--benchmark-quiet")

# A GPU host has torch, transformers, pytest and pytest-benchmark, and so all that they require.
ON_THE_HOST = {"torch", "numpy", "pytest", "pytest-benchmark", "pyyaml", "safetensors"}
BUNDLED_FILES = (
    *("pyproject.toml", "conftest.py", "datasets/kernels", "tests/conftest.py", "tests/tiny_tokenizer.py"),
    *("tests/gpu", "tests/rig", "tests/kernel_files.py", "tests/on_the_rig.py", "tests/retries.py"),
)
MOST_BUNDLED_MB = 40


def install(folder: Path, extras: str) -> None:
    flag, pins = PINS[folder]
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + pins.read_bytes()).hexdigest()[:12]
    if any((folder / f"{digest}-{enough}").exists() for enough in (extras, EXTRAS["setup"])):
        return
    print(f"Installing into {folder}. The first time takes a few minutes.", flush=True)
    if not (folder / "bin/pip").exists():
        venv.create(folder, with_pip=True, symlinks=True)
    run(folder / "bin/python", "-m", "pip", "install", "--quiet", flag, pins, "-e", f".[{extras}]")
    (folder / f"{digest}-{extras}").touch()


def install_servers() -> None:
    """vLLM's own wheel without what needs a GPU, and Ollama from conda-forge if there is micromamba."""
    if not (done := SERVERS_VENV / VLLM).exists():
        print(f"Installing vLLM into {SERVERS_VENV}. That takes a few minutes.", flush=True)
        venv.create(SERVERS_VENV, with_pip=True, symlinks=True)
        pip = (SERVERS_VENV / "bin/python", "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *PINS[VENV])
        run(*pip, "torch")
        run(*pip, "--no-deps", VLLM)
        [vllm] = importlib.metadata.distributions(name="vllm", path=list(map(str, SERVERS_VENV.glob("lib/*/site-*"))))
        needs = [
            one for one in vllm.requires or () if "extra ==" not in one and not re.match(ONLY_FOR_A_GPU, one, re.I)
        ]
        run(*pip, *needs, "pandas", "-e", ROOT / "tests/servers/vllm_ops")  # `vllm bench serve` reads JSONL by pandas
        run(*pip[:3], "uninstall", "--quiet", "--yes", "triton")
        done.touch()
    if not (SERVERS_VENV / "ollama/bin/ollama").exists() and (micromamba := shutil.which("micromamba")):
        run(Path(micromamba), "create", "--quiet", "-y", "-p", SERVERS_VENV / "ollama", "-c", "conda-forge", OLLAMA)


def run(program: Path, *arguments: str | Path, **variables: str) -> None:
    environment = variables | os.environ | {"PATH": f"{program.parent}{os.pathsep}{os.environ.get('PATH', '')}"}
    if status := subprocess.call([program, *arguments], cwd=ROOT, env=environment):
        sys.exit(status)


def cache_bytecode(python: Path) -> None:
    """The tests start hundreds of pytests that write none, and each would compile the package and its plugins anew."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    run(python, "-m", "compileall", "-q", "pytest_energybench")
    # pytest keeps bytecode of its own for a plugin's package, and this imports every module under pytest.
    every_module = [python, "-m", "pytest", "--collect-only", "--doctest-modules", "pytest_energybench"]
    subprocess.call(every_module, cwd=ROOT, stdout=subprocess.DEVNULL)


def on_simulated_cuda(*arguments: str) -> None:
    """With arguments, only the tests that they select."""
    cache_bytecode(python := CUDA_VENV / "bin/python")
    pytest = (python, "tests/rig/cuda/with_cuda.py", "--cards", "h100-sxm", "--", python, "-m", "pytest")
    brief = {"ENERGYBENCH_VALIDATION_DURATION": "0.25", "TRITON_INTERPRET": "1"}
    run(*pytest, "tests/gpu", "-m", "gpu or simulated_cuda", "-ra", *arguments, **brief)
    if not arguments:
        run(*pytest, *DEMO, "--energybench-device=cuda", "--energybench-max-time=3")


def bundle(python_version: str = "3.12", machine: str = "x86_64") -> None:
    import tomllib  # here, so that an older Python gets as far as being told so

    shutil.rmtree(BUNDLE, ignore_errors=True)
    pip = (Path(sys.executable), "-m", "pip", "install", "--quiet", "--no-compile", "--target", BUNDLE / "site")
    wheels = ["--only-binary=:all:", f"--python-version={python_version}"]
    wheels += [f"--platform=manylinux{glibc}_{machine}" for glibc in ("2014", "_2_17", "_2_28")]
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    run(*pip, *wheels, *(one for one in required if re.split("[<>=]", one)[0].lower() not in ON_THE_HOST))
    shutil.rmtree(BUNDLE / "site/bin", ignore_errors=True)
    run(*pip, *wheels, "--no-deps", "accelerate")  # it places a model on a GPU, and would bring a torch of its own
    shutil.rmtree(BUNDLE / "site/bin", ignore_errors=True)
    run(*pip, "--no-deps", ROOT)
    for name in BUNDLED_FILES:
        (BUNDLE / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, BUNDLE / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, BUNDLE / name)
    shutil.copy(ROOT / "tests/gpu/validate.py", BUNDLE)
    (BUNDLE / "python-version").write_text(".".join(python_version.split(".")[:2]))
    size_mb = sum(path.stat().st_size for path in BUNDLE.rglob("*")) / 1e6
    if size_mb > MOST_BUNDLED_MB:
        sys.exit(f"{BUNDLE} has grown to {size_mb:.0f} MB, past the {MOST_BUNDLED_MB} MB that it may be.")
    print(f"Copy {BUNDLE} ({size_mb:.0f} MB) to the GPU host, and there run: python3 {BUNDLE.name}/validate.py")


def main(command: str = "", *arguments: str) -> None:
    if command in EXTRAS:
        install(VENV, EXTRAS[command])
    elif command in ("cuda", "setup-cuda"):
        install(CUDA_VENV, "test")
    if command in ("servers", "setup-servers"):
        install_servers()
    if command == "demo":
        run(VENV / "bin/pytest", *DEMO, *arguments)
    elif command == "test":
        cache_bytecode(VENV / "bin/python")
        chosen = [one for one in arguments if one != "--all"] if "--all" in arguments else [*QUICK, *arguments]
        run(VENV / "bin/pytest", *IN_PARALLEL, *chosen, OMP_NUM_THREADS="1")  # idle threads would spin
    elif command == "lint":
        run(VENV / "bin/ruff", "check")
        run(VENV / "bin/ruff", "format", "--check")
        run(VENV / "bin/mypy")
        run(VENV / "bin/lint-imports")
    elif command == "servers":
        run(VENV / "bin/pytest", "tests/servers", "-m", "real_servers", "-ra", *arguments)
    elif command == "cuda":
        on_simulated_cuda(*arguments)
    elif command == "bundle" and len(arguments) <= 2:
        bundle(*arguments)
    elif command not in ("setup", "setup-cuda", "setup-servers"):
        sys.exit(__doc__)


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("pytest-energybench needs Python 3.11 or later.")
    main(*sys.argv[1:])
