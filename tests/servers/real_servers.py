"""vLLM and Ollama as `dev.py setup-servers` installs them, made to serve on a CPU and on loopback alone."""

import contextlib
import os
import shlex
import shutil
import socket
import subprocess
import time
from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".venv-servers"
VLLM, OLLAMA = FOLDER / "bin/vllm", FOLDER / "ollama/bin/ollama"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "OMP_NUM_THREADS": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
VLLM_FLAGS = ["--enforce-eager", '-cc.custom_ops=["none"]', "--distributed-executor-backend", "uni"]
MODELFILE = '''FROM ./smol
TEMPLATE """{{ range .Messages }}<|im_start|>{{ .Role }}
{{ .Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
PARAMETER num_thread 1
PARAMETER num_ctx 512
'''


def write_small_model(folder):
    """A random Llama of one layer with MODEL's tokenizer, which a CPU serves at about the pace of a GPU."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    settings = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.5, eos_token_id=2, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(settings).save_pretrained(folder)
    return folder


def write_vllm_command(folder, weights):
    """A `vllm` for PATH, on which `vllm serve NAME ...` serves those weights, with each step on simulated card 0."""
    variables = " ".join(
        f"{name}=${{{name}:-{text}}}" for name, text in (VLLM_VARIABLES | {"STEP_ON_RIG": "0"}).items()
    )
    serve = shlex.join([str(VLLM), "serve", str(weights), "--dtype=float32", *VLLM_FLAGS])
    (path := folder / "vllm").write_text(f'#!/bin/bash\nexec env {variables} {serve} --served-model-name "${{@:2}}"\n')
    path.chmod(0o755)
    return path


@contextlib.contextmanager
def running(command, variables, log):
    """Runs the command with a free port in place of {port}, and gives the port once it is open."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [str(word).replace("{port}", str(port)) for word in command]
    variables = os.environ | {name: text.replace("{port}", str(port)) for name, text in variables.items()}
    with log.open("w") as output, subprocess.Popen(command, env=variables, stdout=output, stderr=output) as server:
        try:
            while True:
                assert server.poll() is None, log.read_text()
                with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield port
        finally:
            server.terminate()


def ollama_with_the_model(home):
    """A config's `server` for an Ollama that has MODEL, named smol, with a context of 512 tokens."""
    import huggingface_hub

    files = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    shutil.copytree(files, home / "smol")
    (home / "Modelfile").write_text(MODELFILE)
    variables = {"OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(home)}
    with running([OLLAMA, "serve"], variables, home / "ollama.log") as port:
        own = os.environ | variables | {"OLLAMA_HOST": f"127.0.0.1:{port}"}
        subprocess.run(
            [OLLAMA, "create", "smol", "-f", "Modelfile"], cwd=home, env=own, check=True, capture_output=True
        )
    return {"command": [str(OLLAMA), "serve"], "env": variables}
