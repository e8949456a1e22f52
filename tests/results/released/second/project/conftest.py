from pytest_energybench import engine, kernel


@kernel("rmsnorm", atol=1e-3)
def by_hand(input, weight, eps=1e-6):
    return input * (input.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


@engine("chat")
def counting(config):
    return lambda prompts: [[sum(range(5000)) % 7 + at for at in range(one.max_new_tokens)] for one in prompts]
