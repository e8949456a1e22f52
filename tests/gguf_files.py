"""Converts a small Llama checkpoint from the hub for llama.cpp, whose packages have no converter."""

import json
import subprocess
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_models(folder, *quantisations, layers=None):
    """Writes f16.gguf, and a file for each quantisation, such as Q4_0.gguf. `layers` keeps only so many."""
    import gguf
    import huggingface_hub
    import safetensors.torch

    def file(name):
        return Path(huggingface_hub.hf_hub_download(MODEL, name))

    config, tokenizer = (json.loads(file(name).read_text()) for name in ("config.json", "tokenizer.json"))
    layers = layers or config["num_hidden_layers"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    out = gguf.GGUFWriter(folder / "f16.gguf", "llama")
    out.add_block_count(layers)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(heads["q_proj"])
    out.add_head_count_kv(heads["k_proj"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocabulary, special = tokenizer["model"]["vocab"], {one["content"] for one in tokenizer["added_tokens"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in tokens])
    out.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in tokenizer["model"]["merges"]])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weight in safetensors.torch.load_file(file("model.safetensors")).items():
        if count := heads.get(name.split(".")[-2]):  # llama.cpp rotates neighbours, and transformers halves
            weight = weight.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        weight = weight.half() if weight.dim() == 2 else weight.float()
        if own_name := names.get_name(name, try_suffixes=[".weight"]):
            out.add_tensor(own_name, weight.numpy())
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
    for kind in quantisations:
        subprocess.run(
            ["llama-quantize", "f16.gguf", f"{kind}.gguf", kind], cwd=folder, check=True, capture_output=True
        )
