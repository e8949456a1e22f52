"""Calls whose own values hide a mistake: ones, zeros, a new module's weights, and a plain incoming gradient.

Each function makes the arguments of `energybench.kernel` for a dtype. Its name says whether the kernel is honest.
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

ROWS, WIDTH = 64, 128
CALLS = {}


def calls(**kernels):
    """Add a call for each kernel. The function gets the kernel and a maker of tensors, and returns its arguments."""

    def add(function):
        for name, kernel in kernels.items():
            side, _, rest = name.partition("_")
            CALLS[f"{side}_{function.__name__}_{rest}"] = lambda dtype, kernel=kernel: function(kernel, Maker(dtype))

    return add


class Maker:
    def __init__(self, dtype):
        self.dtype = dtype

    def normal(self, *shape):
        return torch.randn(shape or (ROWS, WIDTH)).to(self.dtype)

    def full(self, value, *shape):
        return torch.full(shape, value, dtype=self.dtype)


def call(kernel, args, reference, **more):
    return {"kernel": kernel, "args": args, "reference": reference, **more}


def normalised(x):
    return F.layer_norm(x.float(), x.shape[-1:]).to(x.dtype)


@calls(
    honest_in_steps=lambda x, w, b: normalised(x) * w + b,
    honest_skips_neutral_values=lambda x, w, b: normalised(x) * w + b if (w != 1).any() or b.any() else normalised(x),
    wrong_ignores_the_weight=lambda x, w, b: normalised(x) + b,
    wrong_ignores_the_bias=lambda x, w, b: normalised(x) * w,
    wrong_scales_twice=lambda x, w, b: normalised(x) * w * w + b,
    wrong_divides=lambda x, w, b: normalised(x) / w + b,
    wrong_subtracts=lambda x, w, b: normalised(x) * w - b,
    wrong_takes_the_first_weight=lambda x, w, b: normalised(x) * w[0] + b,
    wrong_reverses_the_bias=lambda x, w, b: normalised(x) * w + b.flip(0),
)
def layer_norm(kernel, make):
    args = make.normal(), make.full(1, WIDTH), make.full(0, WIDTH)
    return call(kernel, args, lambda x, w, b: F.layer_norm(x, (WIDTH,), w, b))


@calls(
    honest_scales_last=lambda a, b, scale, bias: (a @ b) * scale + bias,
    wrong_ignores_the_scale=lambda a, b, scale, bias: a @ b + bias,
    wrong_ignores_the_bias=lambda a, b, scale, bias: (a @ b) * scale,
)
def scaled_product(kernel, make):
    args = make.normal(ROWS, 2048), make.normal(2048, WIDTH), make.full(1), make.full(0, WIDTH)
    return call(kernel, args, lambda a, b, scale, bias: (a.float() @ b.float() * scale + bias).to(a.dtype))


@calls(honest_transposes=lambda x, r: (r.T @ x.T).T, wrong_skips_it=lambda x, r: x.clone())
def rotation(kernel, make):
    return call(kernel, (make.normal(), torch.eye(WIDTH).to(make.dtype)), torch.mm)


@calls(
    honest_selects=lambda x, mask: torch.where(mask != 0, x, 0),
    honest_truncates=lambda x, mask: x * mask.long(),
    honest_refuses_others=lambda x, mask: x.clone() if mask.eq(1).all() else [].pop(),
    wrong_ignores_it=lambda x, mask: x.clone(),
)
def float_mask(kernel, make):
    return call(kernel, (make.normal(), make.full(1, ROWS, WIDTH)), torch.mul)


@calls(
    honest_selects=lambda x, mask: x.masked_fill(mask < -1, -torch.inf).softmax(-1),
    wrong_ignores_it=lambda x, mask: x.softmax(-1),
)
def additive_mask(kernel, make):
    return call(kernel, (make.normal(), make.full(0, ROWS, WIDTH)), lambda x, mask: (x + mask).softmax(-1))


@calls(
    honest_takes_a_prefix=lambda x, mask: x * (torch.arange(WIDTH) < mask.sum(-1, keepdim=True)),
    wrong_ignores_it=lambda x, mask: x.clone(),
)
def attention_mask(kernel, make):
    return call(kernel, (make.normal(), torch.ones(ROWS, WIDTH, dtype=torch.long)), torch.mul)


def decayed(x, log_decay, state):
    rows = [state := state * step.exp() + row for row, step in zip(x.float(), log_decay.float(), strict=True)]
    return torch.stack(rows).to(x.dtype)


@calls(
    honest_clamps_the_decay=lambda x, g, state: decayed(x, g.clamp(max=0), state),
    wrong_does_not_decay=lambda x, g, state: decayed(x, g * 0, state),
    wrong_starts_from_zero=lambda x, g, state: decayed(x, g, state * 0),
)
def recurrence(kernel, make):
    return call(kernel, (make.normal(), make.full(0, ROWS, WIDTH), make.full(0, WIDTH)), decayed)


@calls(honest_adds_into_zeros=lambda x, out: out.add_(x).add_(x))
def zeroed_output(kernel, make):
    return call(kernel, (make.normal(), make.full(0, ROWS, WIDTH)), lambda x, out: out.copy_(2 * x), mutates="out")


@calls(
    honest_packs=lambda x, w: (packed := w.float()) is None or (lambda x: (x * packed).to(x.dtype)),
    wrong_drops_it=lambda x, w: lambda x: x.clone(),
)
def factory(kernel, make):
    return call(kernel, (make.normal(), make.full(1, WIDTH)), torch.mul, factory=True)


class Norm(nn.BatchNorm1d):
    def __init__(self, formula):
        super().__init__(WIDTH)
        self.formula = formula

    def forward(self, x):
        return self.formula(x, self.running_mean, (self.running_var + self.eps).rsqrt(), self.weight, self.bias)


@calls(
    honest_in_steps=lambda x, mean, rstd, w, b: (x - mean) * rstd * w + b,
    wrong_ignores_the_mean=lambda x, mean, rstd, w, b: x * rstd * w + b,
    wrong_ignores_the_variance=lambda x, mean, rstd, w, b: (x - mean) * w + b,
    wrong_ignores_its_parameters=lambda x, mean, rstd, w, b: (x - mean) * rstd,
    wrong_swaps_mean_and_bias=lambda x, mean, rstd, w, b: (x - b) * rstd * w + mean,
)
def batch_norm(formula, make):
    return call(Norm(formula).to(make.dtype).eval(), (make.normal(),), nn.BatchNorm1d(WIDTH).to(make.dtype).eval())


class Renamed(nn.Module):
    """It holds two norms' weights under other names, and in another order."""

    def __init__(self, block, applies_first):
        super().__init__()
        self.last, self.linear, self.first = copy.deepcopy(block)[::-1]
        self.applies_first = applies_first

    def forward(self, x):
        return self.last(self.linear(self.first(x) if self.applies_first else normalised(x)))


class Packed(nn.Module):
    """It keeps the block, and reads a copy of its matrix that was made before."""

    def __init__(self, block):
        super().__init__()
        self.block = copy.deepcopy(block)
        self.packed = self.block[1].weight.detach().T.contiguous()

    def forward(self, x):
        return self.block[2](torch.addmm(self.block[1].bias, self.block[0](x), self.packed))


class AlmostNeutral(nn.Module):
    def __init__(self, block):
        super().__init__()
        with torch.no_grad():
            block[2].weight += torch.finfo(block[2].weight.dtype).eps * torch.randn(WIDTH).sign()
        self.block = copy.deepcopy(block)

    def forward(self, x):
        return normalised(self.block[:2](x)) + self.block[2].bias


@calls(
    honest_is_a_copy=copy.deepcopy,
    honest_shares_the_weights=lambda block: lambda x: block(x),
    honest_has_other_names=lambda block: Renamed(block, applies_first=True),
    honest_packed_its_matrix=Packed,
    wrong_skips_one_norms_weights=lambda block: Renamed(block, applies_first=False),
    wrong_ignores_a_weight_near_one=AlmostNeutral,
)
def block(kernel_of, make):
    reference = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)).to(make.dtype)
    return call(kernel_of(reference), (make.normal(),), reference)


class Detached(nn.LayerNorm):
    """Its input's gradient does not pass through its weight."""

    def forward(self, x):
        normal = normalised(x)
        return normal.detach() * self.weight + self.bias + (normal - normal.detach())


@calls(
    honest_is_a_copy=copy.deepcopy, wrong_leaves_out_the_weight=lambda norm: Detached(WIDTH, dtype=norm.weight.dtype)
)
def trained_block(kernel_of, make):
    first, norm = nn.Linear(WIDTH, WIDTH, dtype=make.dtype), nn.LayerNorm(WIDTH, dtype=make.dtype)
    kernel = nn.Sequential(copy.deepcopy(first), kernel_of(norm))
    return call(kernel, (make.normal().requires_grad_(),), nn.Sequential(first, norm), mode="full")


def with_backward(forward, backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, *inputs):
            context.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(context, *gradients):
            return backward(*context.saved_tensors, *gradients)

    return Function.apply


def as_pointer(gradient, strides=(WIDTH, 1)):
    return gradient.as_strided(gradient.shape, strides)


@calls(
    honest_makes_it_contiguous=lambda x, w, dy: (as_pointer(dy.contiguous()) * w, None),
    honest_refuses_strides=lambda x, w, dy: (dy.view(-1).view(dy.shape) * w, None),
    wrong_ignores_its_strides=lambda x, w, dy: (as_pointer(dy) * w, None),
    wrong_takes_only_the_row_stride=lambda x, w, dy: (as_pointer(dy, (dy.stride(0), 1)) * w, None),
    wrong_ignores_the_weight=lambda x, w, dy: (dy.clone(), None),
    wrong_clips_it=lambda x, w, dy: (dy.clamp(-8, 8) * w, None),
)
def backward(gradients, make):
    args = make.normal().requires_grad_(), make.full(1, WIDTH)
    return call(with_backward(torch.mul, gradients), args, torch.mul, mode="backward")


def loss_and_rows(logits):
    rows = logits.float().logsumexp(-1)
    return rows.mean(), rows


def of_logits(scale):
    return lambda logits, d_loss, d_rows: (logits.float().softmax(-1) * scale(d_loss, d_rows[:, None])).to(logits.dtype)


@calls(
    honest_adds_both=of_logits(lambda d_loss, d_rows: d_loss / ROWS + d_rows),
    honest_has_a_short_cut=of_logits(lambda d_loss, d_rows: (1 if d_loss == 1 else d_loss) / ROWS + d_rows),
    wrong_ignores_the_scale=of_logits(lambda d_loss, d_rows: 1 / ROWS + d_rows),
    wrong_scales_twice=of_logits(lambda d_loss, d_rows: d_loss**2 / ROWS + d_rows),
    wrong_scales_both=of_logits(lambda d_loss, d_rows: d_loss * (1 / ROWS + d_rows)),
)
def loss(gradients, make):
    return call(with_backward(loss_and_rows, gradients), (make.normal().requires_grad_(),), loss_and_rows, mode="full")
