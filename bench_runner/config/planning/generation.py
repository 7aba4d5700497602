"""Settles how `generate` decodes: freely if there is real input, and else a fixed number of tokens."""

from bench_runner.benchmarks.spec import GenerateSpec
from bench_runner.config.config import NOISE, Config
from bench_runner.config.labels import benchmark_names
from bench_runner.core import tree
from bench_runner.core.errors import UsageError
from bench_runner.core.tree import Tree

_FIXED_TOKENS = 32
NO_REAL_PROMPTS = "needs real input. Give verify.input, a file of prompts or a folder of recordings."


def let_processor_make_input(plain: Tree) -> None:
    """A model of the user's need not describe its input where its own tokenizer or processor makes all of it."""
    model = plain["model"]
    is_undescribed = model.get("source") in ("custom", "hydra") and not (model.get("input") or model.get("example"))
    if is_undescribed and tree.get(plain, "verify.input") and benchmark_names(plain) == ["generate"]:
        model["input"] = ["batch"]


def settle_decoding(config: Config, plain: Tree) -> None:
    """Writes `suite.generate.decoding` as it is signed: `free`, or null with a number of tokens."""
    options = config.suite.get("generate")
    if not isinstance(options, GenerateSpec):
        return
    has_real_input = config.sample_sources("generate")[1] != NOISE
    if options.decoding == "free" and not has_real_input:
        raise UsageError(f"suite.generate.decoding=free {NO_REAL_PROMPTS}")
    section = plain["suite"]["generate"]
    if options.decoding and has_real_input:
        section["decoding"] = "free"
    else:
        section |= {"decoding": None, "new_tokens": options.new_tokens or _FIXED_TOKENS}
