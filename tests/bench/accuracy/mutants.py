"""Four real architectures, trained and untrained, and ways to break each of them."""

from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics

import torch
from torch import nn

SAMPLES, TOKENS = 8192, 16


class Decoder(nn.Module):
    """A small Llama that keeps its cache from call to call."""

    def __init__(self):
        super().__init__()
        from transformers import LlamaConfig, LlamaForCausalLM

        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
        self.llama = LlamaForCausalLM(LlamaConfig(vocab_size=128, attn_implementation="eager", **sizes))
        self.cache, self.keeps_cache = None, True

    def forward(self, tokens):
        output = self.llama(tokens, past_key_values=self.cache, use_cache=not self.training)
        self.cache = output.past_key_values if self.keeps_cache else None
        return output.logits


def _resnet():
    from bench_runner.models.nets.resnet import ResNet

    net = ResNet(18, 1000)
    for name, weight in net.named_parameters():
        if name.endswith("bn2.weight"):  # as timm starts it
            nn.init.zeros_(weight)
    return net


def _htdemucs():
    from demucs.htdemucs import HTDemucs

    return HTDemucs(list("abcd"), channels=8, t_layers=3, t_heads=4, use_train_segment=False)


def _roformer():
    from msst.models.bs_roformer.bs_roformer import BSRoformer

    sizes = {"time_transformer_depth": 1, "freq_transformer_depth": 1, "heads": 2, "dim_head": 16, "num_stems": 4}
    stft = {"stft_n_fft": 512, "stft_hop_length": 256, "stft_win_length": 512, "freqs_per_bands": (16, 16, 32, 64, 129)}
    return BSRoformer(32, depth=2, stereo=True, flash_attn=False, **sizes, **stft)


def _after(path, change):
    def hook(_, inputs, output):
        return (change(output[0], inputs), *output[1:]) if isinstance(output, tuple) else change(output, inputs)

    return lambda net: net.get_submodule(path).register_forward_hook(hook)


def skipped(path):
    return _after(path, lambda _, inputs: inputs[0])


def scaled(path, factor):
    return _after(path, lambda output, _: output * factor)


def shifted(path, axis=-1):
    return _after(path, lambda output, _: output.roll(1, axis))


def cut(path):
    return _after(path, lambda output, _: output.detach())


def gradient_scaled(path, factor):
    return _after(path, lambda output, _: factor * output + (1 - factor) * output.detach())


def frozen(path):
    def apply(net):
        first = []
        _after(path, lambda output, _: (first.append(output.detach().clone()), first[0].clone())[1])(net)

    return apply


def setting(path, name, value):
    return lambda net: setattr(net.get_submodule(path), name, value)


def without(path, argument):
    def hook(_, args, kwargs):
        return args, kwargs | {argument: None}

    return lambda net: net.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)


@dataclass(frozen=True)
class Family:
    build: Callable[[], nn.Module]
    overrides: list[str]
    in_inference: dict[str, Callable]
    in_training: dict[str, Callable]


_AUDIO = ["model.task=separation", "model.input=[batch,2,chunk]", f"chunk_size={SAMPLES}", "batch_size=1"]
_LAYERS = "llama.model.layers"
FAMILIES = {
    "resnet": Family(
        _resnet,
        ["model.task=classification", "model.input=[batch,3,chunk,chunk]", "chunk_size=64", "batch_size=4"],
        {
            "first block skipped": skipped("layer1.0"),
            "last block skipped": skipped("layer4.1"),
            "convolution skipped": skipped("layer2.1.conv1"),
            "norm skipped": skipped("layer3.1.bn1"),
            "branch's sign": scaled("layer3.0.conv2", -1),
            "branch 10% larger": scaled("layer2.0.bn2", 1.1),
            "shortcut halved": scaled("layer4.0.downsample", 0.5),
            "branch shifted a pixel": shifted("layer1.1.conv1"),
            "branch frozen": frozen("layer3.1.conv2"),
            "norm's epsilon": setting("layer2.0.bn1", "eps", 0.5),
        },
        {
            "gradient cut": cut("layer2.1.conv1"),
            "gradient's sign": gradient_scaled("layer4.1.bn2", -1),
            "statistics frozen": setting("layer1.0.bn1", "momentum", 0.0),
        },
    ),
    "htdemucs": Family(
        _htdemucs,
        _AUDIO,
        {
            "transformer layer skipped": skipped("crosstransformer.layers.0"),
            "cross-attention layer skipped": skipped("crosstransformer.layers_t.1"),
            "dilated branch skipped": skipped("encoder.1.dconv"),
            "time branch's dilated branch skipped": skipped("tencoder.0.dconv"),
            "attention's sign": scaled("crosstransformer.layers.2.self_attn", -1),
            "feed-forward doubled": scaled("crosstransformer.layers_t.0.linear2", 2),
            "time decoder 10% larger": scaled("tdecoder.3.conv_tr", 1.1),
            "frequency embedding dropped": setting("", "freq_emb_scale", 0.0),
            "positions dropped": setting("crosstransformer", "weight_pos_embed", 0.0),
            "encoder shifted a frame": shifted("encoder.0.conv"),
            "encoder frozen": frozen("tencoder.1.conv"),
        },
        {
            "gradient cut": cut("crosstransformer.layers.0.linear1"),
            "gradient's sign": gradient_scaled("tdecoder.2.rewrite", -1),
        },
    ),
    "roformer": Family(
        _roformer,
        _AUDIO,
        {
            "time transformer skipped": skipped("layers.0.0"),
            "band transformer skipped": skipped("layers.1.1"),
            "attention's sign": scaled("layers.1.0.layers.0.0", -1),
            "feed-forward halved": scaled("layers.0.1.layers.0.1", 0.5),
            "gates dropped": scaled("layers.0.0.layers.0.0.to_gates", 0),
            "rotation dropped": setting("layers.0.1.layers.0.0", "rotary_embed", None),
            "one stem's mask 20% larger": scaled("mask_estimators.2", 1.2),
            "one band's mask dropped": scaled("mask_estimators.0.to_freqs.3", 0),
            "bands shifted a frame": shifted("band_split", 1),
            "attention frozen": frozen("layers.1.1.layers.0.0"),
        },
        {
            "gradient cut": cut("band_split.to_features.0"),
            "gradient doubled": gradient_scaled("layers.1.0.layers.0.1", 2),
        },
    ),
    "decoder": Family(
        Decoder,
        [f"model.input={{shape:[batch,{TOKENS}],dtype:int64,low:32,high:127}}", "batch_size=2"],
        {
            "cache dropped": setting("", "keeps_cache", False),
            "causal mask dropped": without(f"{_LAYERS}.1.self_attn", "attention_mask"),
            "first layer skipped": skipped(f"{_LAYERS}.0"),
            "last layer skipped": skipped(f"{_LAYERS}.3"),
            "norm skipped": skipped(f"{_LAYERS}.2.post_attention_layernorm"),
            "feed-forward's sign": scaled(f"{_LAYERS}.2.mlp", -1),
            "attention's scale dropped": setting(f"{_LAYERS}.0.self_attn", "scaling", 1.0),
            "values frozen": frozen(f"{_LAYERS}.1.self_attn.v_proj"),
            "keys shifted a token": shifted(f"{_LAYERS}.0.self_attn.k_proj", 1),
            "logits 10% larger": scaled("llama.lm_head", 1.1),
        },
        {
            "gradient cut": cut(f"{_LAYERS}.1.self_attn.q_proj"),
            "gradient's sign": gradient_scaled(f"{_LAYERS}.3.mlp", -1),
        },
    ),
}


_DROPPED_AFTER = {
    "resnet": ["layer2.0.conv1", "layer3.1.conv1", "layer4.1.conv1"],
    "htdemucs": ["encoder.1.conv", "crosstransformer.layers.0.linear1", "tdecoder.1.rewrite"],
    "roformer": ["layers.0.0.layers.0.0", "layers.0.1.layers.0.1", "layers.1.0.layers.0.1"],
    "decoder": [f"{_LAYERS}.0.mlp", f"{_LAYERS}.1.self_attn.o_proj", f"{_LAYERS}.3.mlp"],
}


def _by_hand(x, rate, generator=None):
    """It draws other numbers than PyTorch's dropout does."""
    return x * (torch.rand(x.shape[::-1], generator=generator).permute(*reversed(range(x.dim()))) >= rate)


# Each takes a layer's output, the rate, and the layer's place among those that drop.
RIGHT_DROPOUT = {
    "plain": lambda x, rate, place: nn.functional.dropout(x, rate),
    "in place": lambda x, rate, place: nn.functional.dropout(x.clone(), rate, inplace=True),
    "by hand": lambda x, rate, place: _by_hand(x, rate) / (1 - rate),
}
WRONG_DROPOUT = {
    "none": lambda x, rate, place: x,
    "not in the last layer": lambda x, rate, place: nn.functional.dropout(x, rate * (place < 2)),
    "a third of the rate": lambda x, rate, place: nn.functional.dropout(x, rate / 3),
    "the same mask each time": lambda x, rate, place: (
        _by_hand(x, rate, torch.Generator().manual_seed(place)) / (1 - rate)
    ),
}


def _add_dropout(net, paths, drop):
    net.dropout = nn.Dropout(0.3)
    for place, path in enumerate(paths):
        _after(path, lambda x, _, place=place: drop(x, net.dropout.p, place) if net.dropout.training else x)(net)


def build(family, breakage=None, dropout=None):
    """The reference is the only side that forbids TF32, and is left whole."""
    net, own = FAMILIES[family].build(), FAMILIES[family]
    if dropout:
        _add_dropout(net, _DROPPED_AFTER[family], (RIGHT_DROPOUT | WRONG_DROPOUT)[dropout])
    if breakage and torch.backends.cudnn.allow_tf32:
        (own.in_inference | own.in_training)[breakage](net)
    return net


def _stems(count):
    time = torch.arange(SAMPLES) / 44100
    tones = torch.sin(2 * torch.pi * time * torch.tensor([80, 600, 4000])[:, None] * (1 + torch.rand(count, 3, 1)))
    beats = torch.randn(count, 1, SAMPLES) * torch.exp(-40 * ((time + torch.rand(count, 1, 1)) % 0.1))
    return 0.1 * torch.cat([beats, tones], 1)[:, :, None] * torch.rand(count, 4, 2, 1)


def trained(family, steps=300):
    """Its weights after training on tones and beats, or on Python's help texts, and its first and last loss."""
    torch.manual_seed(0)
    net, losses = build(family).train(), []
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(steps):
        if family == "decoder":
            rows = text[torch.randint(len(text) - 65, (8, 1)) + torch.arange(65)]
            loss = nn.functional.cross_entropy(net(rows[:, :-1]).mT, rows[:, 1:])
        else:
            stems = _stems(2)
            loss = nn.functional.l1_loss(net(stems.sum(1)), stems)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return net.state_dict(), sum(losses[:10]) / 10, sum(losses[-10:]) / 10
