import pytest
import torch

from pytest_energybench import engine, kernel


@kernel("scale", atol=1e-3)
def into_output(x, weight, y):
    torch.mul(x, weight, out=y)


@kernel("scale", mutates=["x"], restore=True)
def in_place(x, weight):
    return x.mul_(weight)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@kernel("sca*", factory=True)
def repacked(weight, dtype):
    packed = weight.to(getattr(torch, dtype))
    return lambda x: (x * packed).float()


@engine("chat")
def counting(config):
    assert config.batch_size in (1, 2)
    return lambda prompts: [[sum(range(5000)) % 7] * prompt.max_new_tokens for prompt in prompts]
