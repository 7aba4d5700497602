"""Seeded models made of the operators that runtimes and traces get wrong, and seeded inputs that show it."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import torch
from torch import nn
from torch.nn import functional as F

RAISED = ""
LENGTH, WIDTH, WORDS, BATCH = 6, 8, 20, 2


def _scores(x):
    return x @ x.mT / WIDTH


def _attend(x, mask):
    return F.scaled_dot_product_attention(x[:, None], x[:, None], x[:, None], attn_mask=mask)[:, 0]


def _causal(keep):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril() & keep[:, None, None, :]


def _rows(ids, x):
    return (ids.abs() % LENGTH)[..., None].expand_as(x)


def _found(x):
    found = x[x[..., 0] > 2.5]
    return x.new_zeros(WIDTH) if found.shape[0] == 0 else found.sum(0)


# Each takes the model, [batch, LENGTH, WIDTH] floats, a mask, token ids and lengths.
BLOCKS = {
    "embedding": lambda m, x, keep, ids, n: m.table(ids) + x,
    "lookup": lambda m, x, keep, ids, n: m.table.weight[ids] * x,
    "index_select": lambda m, x, keep, ids, n: m.table.weight.index_select(0, ids[:, 0]) + x[:, 0],
    "gather": lambda m, x, keep, ids, n: x.gather(1, (n - 1)[:, None, None].expand(-1, 1, WIDTH)),
    "last": lambda m, x, keep, ids, n: x[torch.arange(len(x)), n - 1],
    "one_hot": lambda m, x, keep, ids, n: F.one_hot(ids, WORDS).float() @ m.table.weight,
    "hashed": lambda m, x, keep, ids, n: m.table((ids * 2654435761 + 12345) % WORDS),
    "floor_divide": lambda m, x, keep, ids, n: x * ((ids - 7) // 3 + torch.fmod(ids - 7, 3))[..., None],
    "positions": lambda m, x, keep, ids, n: x + m.table(keep.long().cumsum(1) * keep),
    "buckets": lambda m, x, keep, ids, n: (m.raw * 3).long().remainder(5).float() + m.raw.floor() % 2,
    "bytes": lambda m, x, keep, ids, n: x * (ids.to(torch.uint8) + 250)[..., None],
    "scatter_add": lambda m, x, keep, ids, n: torch.zeros_like(x).scatter_add(1, _rows(ids, x), x),
    "scatter_mean": lambda m, x, keep, ids, n: x.scatter_reduce(1, _rows(ids, x), x, "mean", include_self=False),
    "scatter_max": lambda m, x, keep, ids, n: x.scatter_reduce(1, _rows(ids, x), x, "amax", include_self=False),
    "index_add": lambda m, x, keep, ids, n: x.index_add(1, ids[0].abs() % LENGTH, x),
    "accumulate": lambda m, x, keep, ids, n: x[0].index_put((ids[0].abs() % LENGTH,), x[-1], accumulate=True),
    "causal": lambda m, x, keep, ids, n: x + _attend(x, _causal(keep)),
    "additive": lambda m, x, keep, ids, n: _attend(x, torch.where(_causal(keep), 0.0, -math.inf)),
    "least": lambda m, x, keep, ids, n: _attend(x, ~_causal(keep) * torch.finfo().min),
    "softmax": lambda m, x, keep, ids, n: m.after(_scores(x).masked_fill(~keep[:, None], -math.inf).softmax(-1) @ x),
    "softmax_1e9": lambda m, x, keep, ids, n: _scores(x).masked_fill(~keep[:, None], -1e9).softmax(-1) @ x,
    "attention": lambda m, x, keep, ids, n: m.attention(x, x, x, key_padding_mask=~keep, need_weights=False)[0],
    "encoder": lambda m, x, keep, ids, n: m.encoder(x, src_key_padding_mask=~keep),
    "masked_mean": lambda m, x, keep, ids, n: m.after((x * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)),
    "masked_max": lambda m, x, keep, ids, n: m.after(x.masked_fill(~keep[..., None], -math.inf).amax(1)),
    "by_lengths": lambda m, x, keep, ids, n: x * (torch.arange(LENGTH) < n[:, None])[..., None],
    "where": lambda m, x, keep, ids, n: torch.where((m.raw != 0).any(-1, keepdim=True), x, -x),
    "standardise": lambda m, x, keep, ids, n: m.after(m.raw / m.raw.std((1, 2), keepdim=True)),
    "normalize": lambda m, x, keep, ids, n: F.normalize(m.raw, dim=-1) + F.layer_norm(x, [WIDTH]),
    "log": lambda m, x, keep, ids, n: m.after(m.raw.abs().log()),
    "root": lambda m, x, keep, ids, n: m.after((x + 8).sqrt()),
    "exp": lambda m, x, keep, ids, n: m.after(x.exp() / x.exp().sum(-1, keepdim=True)),
    "saturating": lambda m, x, keep, ids, n: F.softplus(x) + F.gelu(x) + F.silu(x) + x.tanh() + F.elu(x) + F.mish(x),
    "log_softmax": lambda m, x, keep, ids, n: x.log_softmax(-1) + x.logsumexp(-1, keepdim=True),
    "log_sigmoid": lambda m, x, keep, ids, n: F.logsigmoid(x),
    "angles": lambda m, x, keep, ids, n: torch.atan2(m.raw[..., 0], m.raw[..., 1]) + m.raw.sign().sum(-1),
    "rounding": lambda m, x, keep, ids, n: (m.raw * 2).round() + x,
    "pool": lambda m, x, keep, ids, n: F.max_pool1d(m.conv(x.mT).relu(), 2),
    "top": lambda m, x, keep, ids, n: m.table(m.raw[..., 0].topk(3).indices) + m.table(m.raw.argmax(-1))[:, :3],
    "sorted": lambda m, x, keep, ids, n: x.gather(1, ids.argsort(dim=1, stable=True)[..., None].expand_as(x)),
    "recurrent": lambda m, x, keep, ids, n: m.lstm(x)[0],
    "peak": lambda m, x, keep, ids, n: x / m.raw.abs().max().clamp(min=5),
    "skips": lambda m, x, keep, ids, n: x.mean(1) if keep.all() else (x * keep[..., None]).sum(1),
    "loops": lambda m, x, keep, ids, n: torch.stack([x[i, :count].sum(0) for i, count in enumerate(n.tolist())]),
    "finds": lambda m, x, keep, ids, n: _found(x),
    "equal": lambda m, x, keep, ids, n: x if torch.equal(n, n.flip(0)) else x + 1,
    "loud": lambda m, x, keep, ids, n: x / 10 if m.raw.abs().max() > 20 else x,
}


class Generated(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.before = list(blocks), nn.Linear(WIDTH, WIDTH)
        self.after = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
        self.table, self.conv = nn.Embedding(WORDS, WIDTH), nn.Conv1d(WIDTH, 4, 3)
        self.lstm, self.attention = (
            nn.LSTM(WIDTH, 4, batch_first=True),
            nn.MultiheadAttention(WIDTH, 2, batch_first=True),
        )
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True), 1)

    def forward(self, x, keep, ids, lengths):
        layers = SimpleNamespace(**dict(self.named_children()), raw=x)
        hidden = self.before(x)
        return (hidden, *(BLOCKS[name](layers, hidden, keep, ids, lengths) for name in self.blocks))


def blocks_for(seed, count=3):
    """Consecutive seeds go through all blocks, in another order each time round."""
    per_round = math.ceil(len(BLOCKS) / count)
    names = random.Random(seed // per_round).sample(list(BLOCKS), len(BLOCKS))
    return names[seed % per_round * count :][:count]


def example(batch_size):
    """Well-behaved, as the input of a benchmark is."""
    keep, lengths = torch.ones(batch_size, LENGTH, dtype=torch.bool), torch.full((batch_size,), LENGTH)
    return torch.randn(batch_size, LENGTH, WIDTH) / 2, keep, torch.randint(WORDS, (batch_size, LENGTH)), lengths


def case(seed):
    """An input that is awkward in one or two ways, with their names."""
    chance = random.Random(seed)
    torch.manual_seed(seed)
    size = chance.choice([BATCH] * 5 + [1, 3, 5])
    x, keep, ids, lengths = example(size)
    item, place = chance.randrange(size), chance.randrange(1, LENGTH)
    ways = {
        "right padding": lambda: keep[item, place:].fill_(False),
        "left padding": lambda: keep[item, :place].fill_(False),
        "gaps": lambda: keep.copy_(torch.rand(keep.shape) > 0.4),
        "all padding": lambda: keep[item].fill_(False),
        "uneven lengths": lambda: lengths.random_(1, LENGTH + 1),
        "no length": lambda: lengths[item].fill_(chance.choice([0, LENGTH + 1])),
        "repeated ids": lambda: ids.random_(0, 2),
        "ids out of range": lambda: ids[item, chance.choice([0, place])].fill_(
            chance.choice([-1, WORDS, 9000, 2**32 + 1])
        ),
        "zeros": lambda: x[item].fill_(0),
        "ties": lambda: x.mul_(4).round_().div_(4),
        "large": lambda: x[item].mul_(chance.choice([10, 30, 300])),
        "tiny": lambda: x[item].mul_(1e-4),
        "no number": lambda: x[item, place, 0].fill_(chance.choice([math.nan, math.inf, -math.inf])),
    }
    names = chance.sample(list(ways), chance.choice([1, 1, 2]))
    for name in names:
        ways[name]()
    return (x, keep, ids, lengths), names


def difference(ours, eager, inputs):
    """What differs silently: None if the outputs agree, and nothing if ours raises."""
    try:
        found = ours(*(x.clone() for x in inputs))
    except Exception:
        return RAISED
    try:
        with torch.no_grad():
            wanted = eager(*(x.clone() for x in inputs))
    except Exception as error:
        return f"a result, where eager raises {type(error).__name__}"
    for name, mine, theirs in zip(["before", *eager.blocks], found, wanted, strict=True):
        scale = max(1.0, float(theirs.nan_to_num(0, 0, 0).abs().max()))
        if mine.shape != theirs.shape or not torch.allclose(mine, theirs, 1e-3, 1e-3 * scale, equal_nan=True):
            return f"another value of {name}"
    return None


def compare(export, blocks, seeds):
    """Counts the cases by what happened, and lists those that differ silently."""
    eager, counts, silent = Generated(blocks).eval(), Counter(), []
    for seed in seeds:
        (inputs, ways), before = case(seed), export.runner.unproven_calls
        if found := difference(export, eager, inputs):
            silent.append(f"{blocks}, case {seed} ({', '.join(ways)}): {found}")
        counts["raised" if found is RAISED else "original" if export.runner.unproven_calls > before else "fast"] += 1
    return {"counts": counts, "silent": silent}
