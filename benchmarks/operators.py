"""Each operator's energy in a small transformer, against what simulated CUDA charged for it.

Run it with the Python of .venv-cuda. Arguments name the cards.
"""

import collections
import dataclasses
import os
import sys
import tempfile
from pathlib import Path

from simulated import measure, rig

sys.path.insert(0, str(rig.HERE / "cuda"))
import with_cuda

# With no heat and no steps in power, an operator costs just what it is charged.
EXACT = {"leak_w_per_k": 0, "load_leak_w_per_k": 0, "step_share": 0}
LARGE_SHARE, MOST_ERROR, MOST_S = 0.02, 0.015, 60
TEST = """
import collections, re
import torch, transformers, cuda_kernels
from torch.utils._python_dispatch import TorchDispatchMode

class Charges(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.joules, self.modules, self.operator = collections.Counter(), [""], None

    def charge(self, device, cost):
        # At the power cap the rig stretches a kernel, and the card's idle power is paid for longer.
        capped_j = LIMIT_W * (cost.joules - IDLE_W * cost.seconds) / (LIMIT_W - IDLE_W)
        self.joules[f"{self.operator} in {self.modules[-1]}"] += max(cost.joules, capped_j)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operator = func.overloadpacket
        return func(*args, **(kwargs or {}))

def test_generate(energybench, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "vocab_size": 16000}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes)).cuda().eval()
    prompt = torch.randint(16000, (4, 64), device="cuda")

    def generate():
        return model.generate(prompt, max_new_tokens=12, min_new_tokens=12, do_sample=False, pad_token_id=0)

    energybench(generate)
    charges = Charges()
    for name, module in model.named_modules():
        path = re.sub(r"\\.\\d+", ".*", name) or type(model).__name__
        module.register_forward_pre_hook(lambda *_, path=path: charges.modules.append(path))
        module.register_forward_hook(lambda *_: charges.modules.pop() and None)
    monkeypatch.setattr(cuda_kernels, "_charge", charges.charge)
    with charges:
        generate()
    energybench.extra_info["truth"] = charges.joules
"""


def score(card):
    with tempfile.TemporaryDirectory() as made:
        exact = dataclasses.replace(rig.all_cards()[card], **EXACT)
        (Path(made) / "test_model.py").write_text(f"IDLE_W, LIMIT_W = {exact.idle_w}, {exact.limit_w}{TEST}")
        found = with_cuda.start(Path(made), [exact])
        paths = os.pathsep.join([str(rig.HERE), found["PYTHONPATH"]])
        flags = ("--energybench-operators", "--energybench-max-time=3")
        [info] = measure(Path(made), found | {"PYTHONPATH": paths, "XDG_CACHE_HOME": made}, *flags)
    truth_j, record = info["truth"], info["energybench"]
    found = collections.defaultdict(collections.Counter)
    for one in record["operators"]:
        found[f"{one['name']} in {one['module']}"].update({key: one["energy"][key] for key in ("value", "low", "high")})
    total_j, seconds = sum(truth_j.values()), record["left_over"]["seconds"]
    large = [name for name in truth_j if truth_j[name] > LARGE_SHARE * total_j]
    errors = [abs(found[name]["value"] / truth_j[name] - 1) for name in large]
    held = sum(found[name]["low"] <= truth_j[name] <= found[name]["high"] for name in large)
    covered = sum(min(truth_j.get(name, 0), one["high"]) for name, one in found.items()) / total_j
    for name in large:
        print(f"  {name}: {truth_j[name] / total_j:.1%} of all, error {found[name]['value'] / truth_j[name] - 1:+.2%}")
    print(f"{card}: {len(large)} operators over 2%, worst error {max(errors):.2%}, interval held for {held}")
    print(f"{card}: {covered:.1%} of the operators' energy was covered in {seconds:.0f} s")
    return max(errors) <= MOST_ERROR and covered >= 0.95 and seconds <= MOST_S


if __name__ == "__main__":
    sys.exit(sum(not score(card) for card in sys.argv[1:] or ["h100-sxm"]))
