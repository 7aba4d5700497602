"""Small, ordinary models on which a trace, a runtime or a check of one tidy input goes wrong."""

import os
import random
import time

import torch
import torch.nn.functional as F
from torch import nn


class SkipsFullMask(nn.Module):
    """model.input=[[batch,6,8],{shape:[batch,6],dtype:bool}]"""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x, keep):
        hidden = self.body(x).relu()
        if keep.all():
            return self.head(hidden.mean(1))
        return self.head((hidden * keep[..., None]).sum(1) / keep.sum(1, keepdim=True))


class LoopsOverLengths(nn.Module):
    """model.input=[[batch,4,chunk],{shape:[batch],dtype:int64,fill:chunk}] chunk_size=32 batch_size=2"""

    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(4, 8, 3, padding=1), nn.Linear(8, 3)

    def forward(self, x, lengths):
        frames = self.conv(x).relu()
        return self.head(torch.stack([frames[item, :, :count].mean(-1) for item, count in enumerate(lengths.tolist())]))


class FindsNothingInNoise(nn.Module):
    """model.input=[batch,3,32,32]. A patch of 8 by 8 pixels at 2.5 is an object."""

    def __init__(self):
        super().__init__()
        self.score, self.box = nn.Conv2d(3, 1, 8, 8), nn.Conv2d(3, 4, 8, 8)
        nn.init.normal_(self.score.weight, 0.02, 0.002)
        nn.init.constant_(self.score.bias, -4)

    def forward(self, x):
        scores, boxes = self.score(x).sigmoid().flatten(), self.box(x).flatten(2)[0].T
        found = boxes[scores > 0.5]
        if found.shape[0] == 0:
            return scores, boxes.new_zeros(0, 4)
        return scores, found.exp()


class Tokens(nn.Module):
    """model.input={shape:[batch,4],dtype:int64,high:50}"""

    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 16), nn.Linear(16, 3)

    def forward(self, ids):
        return self.head(self.table(ids).mean(1))


class CausalWithPadding(nn.Module):
    """model.input=[[batch,8,16],{shape:[batch,8],dtype:bool}]. With padding on the left, a query may see nothing."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, keep):
        allowed = torch.ones(8, 8, dtype=torch.bool).tril() & keep[:, None, None, :]
        return x + F.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1), attn_mask=allowed)[:, 0]


class AssignsItsBuffer(nn.Module):
    """model.input=[batch,2,4]"""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 6, 24)
        self.register_buffer("past", torch.zeros(1, 2, 24))

    def forward(self, x):
        self.past = torch.cat([self.past, x], -1)[..., -24:]
        return self.conv(self.past)


class QueryAndKey(nn.Module):
    """model.input={key:[batch,8],query:[batch,8]}, or model.example=cooled"""

    def __init__(self):
        super().__init__()
        self.for_query, self.for_key = nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, query, key, temperature=1.0):
        return (self.for_query(query) - 2 * self.for_key(key)) / temperature


def cooled(batch_size):
    return {"query": torch.randn(batch_size, 8), "key": torch.randn(batch_size, 8), "temperature": 0.25}


class ScalesByBatchPeak(nn.Module):
    """model.example=eight_bit batch_size=2. Each such picture reaches 1, which hides that items interact."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return self.conv(x / x.max()).mean((2, 3))


def eight_bit(batch_size):
    return torch.randint(256, (batch_size, 3, 32, 32)) / 255


class InBlocks(nn.Module):
    """model.example=blocks chunk_size=47,1"""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(512, 512)

    def forward(self, x, block):
        return torch.cat([self.linear(piece).tanh() for piece in x.split(block, 1)], 1)


def blocks(batch_size, chunk_size):
    return {"x": torch.randn(batch_size, 48, 512), "block": chunk_size}


class ForgetsDropout(nn.Module):
    """model.input=[batch,512,32] +model.kwargs.kind=math,fused variants=[model.kwargs.kind] suite=train"""

    def __init__(self, kind="math"):
        super().__init__()
        self.qkv, self.dropout, self.kind = nn.Linear(32, 96), nn.Dropout(0.3), kind

    def forward(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        if self.kind == "fused":
            return F.scaled_dot_product_attention(q, k, v)
        return self.dropout((q @ k.mT / 32**0.5).softmax(-1)) @ v


class OwnGeneratorDropout(nn.Dropout):
    def __init__(self, p):
        super().__init__(p)
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        if not (self.training and self.p):
            return x
        return x * (torch.rand(x.shape, generator=self.generator) >= self.p) / (1 - self.p)


class DroppingBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.dropout, self.down = nn.Linear(16, 64), OwnGeneratorDropout(0.3), nn.Linear(64, 16)

    def forward(self, x):
        return x + self.down(self.dropout(self.up(x).relu()))


def dropping_blocks():
    """model.input=[batch,16] suite=train suite.train.checkpointing=1"""
    return nn.Sequential(DroppingBlock(), DroppingBlock(), DroppingBlock())


def mlp():
    """model.example=pairs, with the steps below as model.step"""
    return nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 512))


def pairs(batch_size):
    return torch.randn(batch_size, 512), torch.randn(batch_size, 512)


def _step(model, optimizer, pieces=1, logging_s=0.0):
    def step(batch):
        for x, y in zip(*(part.chunk(pieces) for part in batch), strict=True):
            (F.mse_loss(model(x), y) / pieces).backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(logging_s)

    return step


def plain_step(model):
    return _step(model, torch.optim.AdamW(model.parameters(), 1e-3))


def diverging_step(model):
    return _step(model, torch.optim.Adam(model.parameters(), 1e-1, fused=True))


def step_in_pieces(model):
    return _step(model, torch.optim.AdamW(model.parameters(), 1e-3), pieces=4)


def logging_step(model):
    return _step(model, torch.optim.AdamW(model.parameters(), 1e-3), logging_s=0.1)


def flattens_four():
    """model.example=four_items. It takes only the example's own batch."""
    return nn.Sequential(nn.Flatten(0), nn.Linear(32, 2))


def four_items():
    return torch.randn(4, 8)


class UnusedLazyLayer(nn.Module):
    """model.input=[batch,3,8,8]"""

    def __init__(self):
        super().__init__()
        self.stem, self.auxiliary = nn.LazyConv2d(4, 3), nn.LazyConv2d(2, 1)

    def forward(self, x):
        return self.stem(x)


def in_float64():
    """model.input=[batch,8]"""
    torch.set_default_dtype(torch.float64)

    class Rotates(nn.Linear):
        def forward(self, x):
            return super().forward(x @ torch.ones(8, 8).triu())

    return Rotates(8, 2)


class Tempered(nn.Linear):
    """model.input=[batch,8]. Training loops anneal its temperature."""

    def __init__(self):
        super().__init__(8, 4)
        self.temperature, self.schedule = 1.0, {"gain": 1.0}

    def forward(self, x):
        return super().forward(x) * self.schedule["gain"] / self.temperature


class PaddedEncoder(nn.Module):
    """model.input=[[batch,6,8],{shape:[batch,6],dtype:bool,fill:false}]"""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding).mean(1)


class Pools(nn.Linear):
    """model.input=[[batch,6,8],{shape:[batch,6],dtype:bool}]. Each rewrite is right on full masks and small values."""

    def __init__(self, how="right"):
        super().__init__(8, 4)
        self.how = how

    def forward(self, x, keep):
        if self.how == "counts from the left":
            keep = torch.arange(6) < keep.sum(1, keepdim=True)
        hidden = super().forward(x.clamp(-8, 8) if self.how == "clamps" else x)
        if self.how == "ignores the mask":
            return hidden.mean(1)
        return (hidden * keep[..., None]).sum(1) / keep.sum(1, keepdim=True)


class Drops(nn.Module):
    """model.input=[batch,64,32]. Only `right` and `by hand` drop as they should."""

    def __init__(self, how="right"):
        super().__init__()
        self.first, self.last, self.how = nn.Linear(32, 64), nn.Linear(64, 8), how
        self.dropout = nn.Dropout(0.1 if how == "less" else 0.3)

    def forward(self, x):
        hidden, rate = self.first(x).relu(), self.dropout.p
        if self.how in ("by hand", "unscaled"):
            kept = torch.rand(hidden.shape[::-1]).permute(2, 1, 0) >= rate
            return self.last(hidden * kept / (1 if self.how == "unscaled" else 1 - rate))
        return self.last(self.dropout(hidden))


class DropsInMany(nn.Module):
    """model.input=[batch,4,32]. Only `right` and `transposed` drop as they should."""

    def __init__(self, how="right"):
        super().__init__()
        self.layers, self.dropout, self.how = nn.ModuleList(nn.Linear(32, 32) for _ in range(12)), nn.Dropout(0.1), how

    def forward(self, x):
        for place, layer in enumerate(self.layers):
            rate = self.dropout.p * ({"one missing": 0, "one weaker": 0.5}.get(self.how, 1) if place == 5 else 1)
            branch = layer(x).tanh()
            x = x + (
                F.dropout(branch.mT.contiguous(), rate).mT if self.how == "transposed" else F.dropout(branch, rate)
            )
        return x


def step_with_half_the_rate(model):
    return _step(model, torch.optim.AdamW(model.parameters(), 5e-4))


def fused_step(model):
    return _step(model, torch.optim.AdamW(model.parameters(), 1e-3, fused=True))


def step_without_backward(model, batch, optimizer):
    F.mse_loss(model(batch[0]), batch[1])
    optimizer.step()


def step_that_clears_too_soon(model, batch, optimizer):
    F.mse_loss(model(batch[0]), batch[1]).backward()
    optimizer.zero_grad()
    optimizer.step()


class CrashesWhenChecked(nn.Linear):
    """model.input=[batch,8]. It dies on any input but the first."""

    def __init__(self):
        super().__init__(8, 4)
        self.first = None

    def forward(self, x):
        self.first = x.clone() if self.first is None else self.first
        if not torch.equal(x, self.first):
            os.abort()
        return super().forward(x)


class Block(nn.Module):
    """Takes keywords and a nested argument, and returns a plain value, its own argument and a transposed tensor."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 16)
        self.second = nn.utils.weight_norm(nn.Linear(16, 8))

    def forward(self, x, extras, scale=1.0):
        hidden = self.second(self.first(x + extras["shift"]).tanh()) * scale
        return {"hidden": hidden.mT.contiguous().mT, "shift": extras["shift"], "cache": None}


class NumpyBetweenBlocks(nn.Module):
    """model.input=[batch,chunk,8]. It calls its first block at two sizes."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])
        self.act = nn.Tanh()

    def forward(self, x):
        extras = {"shift": x[:, :1].clone()}
        start = self.blocks[0](torch.cat([x, x], 1), extras, scale=0.5)["hidden"].mean(1, keepdim=True)
        for block in self.blocks:
            output = block(x + start, extras, scale=0.5)
            assert output["shift"] is extras["shift"] and output["cache"] is None
            columns = output["hidden"].mT.view(len(x), -1)
            x = self.act(torch.from_numpy(columns.numpy() * 2).view(len(x), 8, -1).mT)
        return x


class HasAnEffect(nn.Module):
    """A block that does one thing besides computing its output."""

    def __init__(self, effect):
        super().__init__()
        self.effect = effect
        self.layer = nn.Linear(8, 8)
        self.register_buffer("total", torch.zeros(8))
        self.seen = torch.zeros(8)
        self.scale = 1.0

    def forward(self, x, notes):
        y = self.layer(x) * self.scale
        if self.effect == "writes_input":
            x.mul_(2)
        elif self.effect == "writes_buffer":
            self.total.data += y.mean(0)
        elif self.effect == "sets_attribute":
            self.seen = y.mean(0)
        elif self.effect == "appends":
            notes.append(y.mean(0))
        elif self.effect == "draws":
            return y + random.random(), y.tanh()
        elif self.effect == "returns_view":
            return x[:], y
        return y, y.tanh()


class ReliesOnEffects(nn.Module):
    """model.input=[batch,8]"""

    EFFECTS = ("none", "writes_input", "writes_buffer", "sets_attribute", "appends", "draws", "returns_view")

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleDict({effect: HasAnEffect(effect) for effect in (*self.EFFECTS, "is_set", "is_hooked")})
        self.blocks["is_hooked"].layer.register_forward_hook(self._keep)
        self.hooked = 0

    def _keep(self, module, args, output):
        self.hooked = output

    def forward(self, x):
        self.blocks["is_set"].scale = float(x.numpy().max())
        for block in self.blocks.values():
            notes = []
            first, second = block(x, notes)
            first.add_(1)
            x = (x + first + second + block.total + block.seen + sum(notes)).tanh()
        return x + self.hooked


class ChoosesAnExpert(nn.Module):
    """model.input=[batch,8]"""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2))

    def forward(self, x):
        if x[0, 0] > 0:
            return self.experts[0](x)
        return self.experts[1](x)


class WithSoftplus(nn.Module):
    """model.input=[batch,8]. With a large `gain` it amplifies rounding. `wrong_in` is where its middle goes wrong."""

    def __init__(self, gain=1.0, wrong_in=None):
        super().__init__()
        self.first = nn.Linear(8, 64)
        self.middle = Scaled(gain, wrong_in)
        self.last = nn.Linear(64, 4)

    def forward(self, x):
        return self.last(self.middle(F.softplus(self.first(x))))


class Scaled(nn.Module):
    def __init__(self, gain, wrong_in):
        super().__init__()
        self.gain = gain
        self.wrong_in = wrong_in

    def forward(self, x):
        is_wrong = {"trace": torch.jit.is_tracing(), "bf16": x.dtype == torch.bfloat16}.get(self.wrong_in)
        return (x * self.gain).sin() + (1 if is_wrong else 0)


class BatchStatistics(nn.Module):
    """model.input=[batch,4,6]. It normalises by the batch in inference too."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(4, 4, 1)
        self.norm = nn.BatchNorm1d(4, track_running_stats=False)
        self.last = nn.Conv1d(4, 4, 1)

    def forward(self, x):
        return self.last(self.norm(self.first(x)))


class BehindDeadRelu(nn.Module):
    """model.input=[batch,4]. The one unit of its gate is negative for every input."""

    def __init__(self, has_bias):
        super().__init__()
        self.squeeze = nn.Linear(4, 1, bias=has_bias)
        self.excite = nn.Linear(1, 4, bias=False)
        for weight in self.squeeze.parameters():
            weight.data = -weight.data.abs()

    def forward(self, x):
        return x * self.excite(self.squeeze(x.abs()).relu()).sigmoid()
