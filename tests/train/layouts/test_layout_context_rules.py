"""Each rule gives the values and the gradients of the same call on whole tensors, or refuses."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from rank_processes import on_ranks
from torch import nn
from torch.nn.attention.bias import causal_upper_left
from torch.utils.checkpoint import checkpoint

from steplab.core.errors import Unsupported
from steplab.train import group
from steplab.train.parallel.layout import per_token
from steplab.train.parallel.positions.functions import route_autograd_functions
from steplab.train.parallel.positions.ranks import ContextRanks
from steplab.train.parallel.positions.split import PositionSplit
from steplab.train.parallel.positions.split_tensor import SplitTensor, split_whole, whole_of

RANKS, B, T, W = 3, 2, 7, 12
LABELS = torch.tensor([[1, 5, -100, 0, 11, 3, 3], [7, 2, 9, 4, -100, -100, -100]])
KEPT = LABELS >= 0
IDS = LABELS.clamp(min=0)
WINDOW = torch.ones(T, T).tril().triu(-2).bool()
CLASS_WEIGHTS = torch.linspace(0.5, 2, W, dtype=torch.float64)


class Scale(torch.autograd.Function):
    """Its backward pass sums over positions, and is not linear in the gradient."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return (grad * weight).clamp(-0.5, 0.5), (grad * x).sum((0, 1))


class Total(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.square().sum()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


SCALE = Scale.apply


@per_token
def picked(x, labels):
    assert type(x) is type(labels) is torch.Tensor
    return x.gather(-1, labels[..., None])


def heads(x, count):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def attend(x, count, groups=None, **keys):
    query = heads(x, count)
    key, value = query.sin()[:, :groups], query.cos()[:, :groups]
    return F.scaled_dot_product_attention(query, key, value, enable_gqa=bool(groups), **keys)


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


def hooked(x):
    x = x * 2
    x.register_hook(lambda grad: grad / grad.norm())
    return x


def routed(x, w):
    tokens = x.flatten(0, 1)
    choice, result = tokens[:, :3].argmax(-1), torch.zeros_like(tokens)
    for expert in range(3):
        (rows,) = torch.where(choice == expert)
        result.index_add_(0, rows, tokens[rows] * w[expert])
        result[choice == expert] += tokens[choice == expert].sin()
    return result


def multi_head(x, w, **keys):
    x = x.transpose(0, 1)
    arguments = W, 3, w.repeat(3, 1), w.flatten()[: 3 * W], None, None, False, 0.0, w, None
    return F.multi_head_attention_forward(x, x, x, *arguments, **keys)[0]


SPLIT = {
    "table of positions": lambda x, w: x + w[:T],
    "whole first": lambda x, w: w[:T, :1] * x - 1 / (2 + x.abs()) ** 2,
    "in place": lambda x, w: x.clone().mul_(w[0]).masked_fill_(KEPT[..., None], 0).relu_(),
    "where": lambda x, w: torch.where(KEPT[..., None], x, w[:T]).clamp(max=x.cos()),
    "maximum": lambda x, w: torch.max(x, w[:T]),
    "casts": lambda x, w: x.float().to(w) * w[:T].type_as(x),
    "linear": lambda x, w: F.gelu(F.linear(F.layer_norm(x, (W,), w[0]), w, w[1])),
    "addmm": lambda x, w: torch.addmm(w[0], x.view(-1, W), w, alpha=2).view(B, T, W),
    "matmul": lambda x, w: (w @ x.mT).mT + x @ w,
    "einsum": lambda x, w: torch.einsum("b...w,wv->vb...", x, w),
    "conv of width 1": lambda x, w: F.conv1d(x.mT, w[..., None]),
    "length first": lambda x, w: x.transpose(0, 1).reshape(T * B, 3, 4).view(T, B * 3, 4),
    "heads into batch": lambda x, w: heads(x, 3).reshape(B * 3, T, 4).view(B, -1, T, 4),
    "flat and back": lambda x, w: (x.flatten() * w.flatten().repeat(2)[: x.numel()]).view_as(x),
    "rotary": lambda x, w: torch.cat([-x[..., 6:], x[..., :6]], -1) * w[None, :T].cos(),
    "complex": lambda x, w: torch.view_as_real(torch.view_as_complex(x.view(B, T, 6, 2)) * 1j),
    "stack": lambda x, w: torch.stack([x[..., ::2], x[..., 1::2], w[:T, :6].expand(B, T, 6)], 1),
    "expand": lambda x, w: x[:, None].expand(2, B, 3, -1, W).repeat_interleave(2, 2).squeeze(),
    "repeat": lambda x, w: x.repeat(2, 1, 2, 1).repeat_interleave(2, 2),
    "other dims": lambda x, w: x.softmax(-1).cumsum(0).topk(3).values.sum(0).flip(-1),
    "unbind": lambda x, w: x.unbind()[1] * x.chunk(2)[0].var(-1, keepdim=True),
    "shift": lambda x, w: x[:, :-1] * w[: T - 1],
    "empty parts": lambda x, w: F.linear(x[:, 5:], w).flatten(0, 1).log_softmax(-1),
    "steps": lambda x, w: x[None, 1, 1::2],
    "flat slice": lambda x, w: x.flatten(0, 1)[2:12],
    "chunks": lambda x, w: torch.cat([part.sin() for part in x.flatten(0, 1).split(4)]),
    "prefix": lambda x, w: torch.cat([w[:2].expand(B, 2, W), x, w[2:3].expand(B, 1, W)], 1),
    "empty cache": lambda x, w: torch.cat([x.new_tensor([]), x], dim=-2),
    "pad": lambda x, w: F.pad(x, (1, 0, 2, -1), value=3.0),
    "mask": lambda x, w: x[KEPT],
    "split mask": lambda x, w: x[x > 0],
    "pairs": lambda x, w: x[torch.arange(B)[:, None], torch.arange(T), IDS],
    "apart": lambda x, w: x.view(B, T, 3, 4)[[1, 0], :, [2, 2]],
    "gather": lambda x, w: x.gather(2, IDS[..., None]) + F.one_hot(x.argmax(-1), W),
    "scatter": lambda x, w: torch.zeros_like(x).scatter(-1, *x.topk(2)[::-1]),
    "lookup": lambda x, w: w[x.argmax(-1)] + F.embedding(x.argmin(-1), w) + x,
    "assign slice": lambda x, w: assign(x, (slice(None), slice(2, 6)), w[:4]),
    "assign first": lambda x, w: assign(x, (slice(None), 0), w[:B]),
    "assign mask": lambda x, w: assign(x, KEPT, w[: int(KEPT.sum())]),
    "image features": lambda x, w: x.masked_scatter(KEPT[..., None], w),
    "distribution": lambda x, w: torch.distributions.Categorical(logits=x).entropy(),
    "broadcast": lambda x, w: torch.broadcast_tensors(w[:T], x[..., :1])[1],
    "group norm": lambda x, w: F.group_norm(x.flatten(0, 1), 3, w[0], w[1]),
    "one of each": lambda x, w: F.gumbel_softmax(x.detach()).sum(-1, keepdim=True) * x,
    "experts": routed,
    "unreduced": lambda x, w: F.cross_entropy(x.mT, LABELS, reduction="none"),
    "cosine": lambda x, w: F.cosine_similarity(x, w[:T], dim=-1),
    "per token": lambda x, w: picked(x, IDS),
    "function": lambda x, w: Scale.apply(x, w[0]),
    "hook": lambda x, w: hooked(x),
    "checkpoint": lambda x, w: checkpoint(attend, x @ w, 3, use_reentrant=False),
    "reentrant": lambda x, w: checkpoint(attend, x @ w, 3, use_reentrant=True),
    "all-to-all": lambda x, w: attend(x, 6, is_causal=True, scale=0.3),
    "all-to-all, groups": lambda x, w: attend(x, 6, 2, attn_mask=WINDOW),
    "all-to-all, bias": lambda x, w: attend(x, 3, attn_mask=w[:T, :T] * w[0, :3, None, None]),
    "all-to-all, empty part": lambda x, w: attend(x[:, :4], 3, is_causal=True),
    "gathered": lambda x, w: attend(x, 4, 2, is_causal=True),
    "gathered, padding": lambda x, w: attend(x, 2, attn_mask=KEPT[:, None, None]),
    "gathered, window": lambda x, w: attend(x, 2, attn_mask=WINDOW),
    "gathered, empty part": lambda x, w: attend(x[:, :4], 2, is_causal=True),
    "gathered, bias object": lambda x, w: attend(x, 2, attn_mask=causal_upper_left(T, T)),
    "whole keys": lambda x, w: F.scaled_dot_product_attention(x, w[None], w[None].cos()),
    "multi-head": lambda x, w: multi_head(x, w, need_weights=False, key_padding_mask=~KEPT),
}
WHOLE = {
    "sum": lambda x, w: x.sum() + x.sum((0, 1), keepdim=True) + x.flatten(0, 1).mean(0),
    "pooled": lambda x, w: x.mean(1) + x[:, -1] + x[:, 0] + x.amax(1) + x.max() + x.std(),
    "squeezed": lambda x, w: x[:1, -1:].squeeze() @ w,
    "logsumexp": lambda x, w: x.logsumexp((1, 2)),
    "contraction": lambda x, w: x.mT @ x.sin(),
    "into a whole tensor": lambda x, w: torch.zeros_like(w[:T]).add_(x[0]),
    "counts": lambda x, w: x.mean() * torch.bincount(x.argmax(-1).flatten(), minlength=W),
    "function": lambda x, w: Total.apply(x),
    "mean": lambda x, w: F.cross_entropy(x[:, :-1].flatten(0, 1), LABELS[:, 1:].flatten()),
    "weighted": lambda x, w: F.cross_entropy(x.mT, LABELS, CLASS_WEIGHTS, label_smoothing=0.1),
    "ignored": lambda x, w: F.nll_loss(x.mT, IDS, ignore_index=3),
    "empty part": lambda x, w: F.cross_entropy(x[0, :2], IDS[0, :2], reduction="sum"),
    "soft": lambda x, w: F.cross_entropy(x.mT, w[:, :T].softmax(0).expand(B, W, T)),
    "mse": lambda x, w: F.mse_loss(x, w[:T].expand_as(x)) + F.l1_loss(x, x.cos(), reduction="sum"),
    "kl": lambda x, w: F.kl_div(x.log_softmax(-1), (x @ w).softmax(-1), reduction="batchmean"),
    "whole query": lambda x, w: F.scaled_dot_product_attention(w.expand(B, W, W), x, x),
}
REFUSED = {
    "cumsum": lambda x, w: x.cumsum(1),
    "softmax": lambda x, w: x.softmax(1),
    "roll": lambda x, w: x.roll(1),
    "flip": lambda x, w: x.flip(0, 1),
    "sub": lambda x, w: x[:, 1:] - x[:, :-1],
    "linear": lambda x, w: F.linear(x.mT, w[:, :T]),
    "matmul": lambda x, w: w[:T, :T] @ x,
    "einsum": lambda x, w: torch.einsum("bqw,bkw->bqk", x, x),
    "layer_norm": lambda x, w: F.layer_norm(x, (T, W)),
    "conv1d": lambda x, w: F.conv1d(x.mT, w[..., None].repeat(1, 1, 2)),
    "view": lambda x, w: x.view(B, W, T),
    "__getitem__": lambda x, w: x[:, 3],
    "fft_fft": lambda x, w: torch.fft.fft(x, dim=1),
    "bmm": lambda x, w: multi_head(x, w, need_weights=True),
    "mul": lambda x, w: SCALE(x, w[0]),
}


def join():
    group.join("cpu")
    route_autograd_functions()
    return PositionSplit.even(ContextRanks(RANKS, nn.Module(), dist.group.WORLD), 1, T)


def outcome(function, split):
    torch.manual_seed(0)
    x, w = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(B, T, W), (W, W)])
    result = function(split_whole(x, split) if split else x, w)
    whole = whole_of(result)
    torch.manual_seed(1)
    ((whole * torch.randn(whole.shape)).sum() + 0 * w.sum()).backward()
    for grad in (x.grad, w.grad) if split else ():
        dist.all_reduce(grad.div_(RANKS))
    return isinstance(result, SplitTensor), (whole.detach(), x.grad, w.grad)


def compare_all():
    split, failures = join(), []
    for cases, stays_split in ((SPLIT, True), (WHOLE, False)):
        for name, function in cases.items():
            try:
                is_split, found = outcome(function, split)
                torch.testing.assert_close(found, outcome(function, None)[1])
                assert is_split == stays_split
            except Exception as error:
                failures.append(f"{name}: {error!r}")
    for name, function in REFUSED.items():
        try:
            outcome(function, split)
            failures.append(f"{name} ran")
        except Unsupported as error:
            failures += [] if f"{name}" in str(error).partition(" in ")[0] else [str(error)]
    return failures + dropout_failures(split)


def dropout_failures(split):
    torch.manual_seed(0)
    ones = split_whole(torch.ones(B, T, 96), split)
    mixed = F.scaled_dot_product_attention(*[heads(ones, 3)] * 3, dropout_p=0.5)
    masks, by_head = whole_of(F.dropout(ones)).flatten(0, 1), whole_of(mixed).transpose(0, 1)
    draws = [None] * RANKS
    dist.all_gather_object(draws, torch.rand(()).item())
    checks = {
        "positions share a mask": len(masks.unique(dim=0)) == B * T,
        "heads share a mask": len(by_head.unique(dim=0)) == 3,
        "the generators came apart": len(set(draws)) == 1,
    }
    return [what for what, holds in checks.items() if not holds]


def test_rules_on_uneven_parts():
    failures = sorted({each for rank in on_ranks(RANKS, compare_all) for each in rank})
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_every_slice_keeps_each_index_on_its_rank(step):
    split = PositionSplit.even(ContextRanks(RANKS, nn.Module()), 0, 11)
    indices, own = torch.arange(11), set(range(4))
    for start in range(-12, 12):
        for stop in range(-12, 12):
            wanted = indices[start:stop:step].tolist()
            sliced, local = split.sliced(slice(start, stop, step))
            assert split.part(indices)[local].tolist() == [i for i in wanted if i in own]
            assert sliced.length == len(wanted)
