"""The keys of `model=hf`."""

from typing import Annotated

from bench_runner.config.roles import Role
from bench_runner.config.section import Count, Text
from bench_runner.models.spec import HubModel, TaskName


class HfModel(HubModel):
    needs = (
        "transformers.modeling_utils",
        "transformers.models.auto.processing_auto",
        "transformers.models.auto.modeling_auto",
    )
    implementation = "bench_runner.models.sources.hf.build:build"
    planning = "bench_runner.models.sources.hf.planning"
    task: TaskName | None = None  # type: ignore[assignment]
    """Default: the model's own."""
    head: Annotated[Text | None, Role.TEXT] = None
    """The class of transformers to build, such as `AutoModel`. Default: the one that its config names."""
    pooling: bool | None = None
    """Whether inference includes [the pooling](../guides/hugging-face.md#embeddings) of a sentence-transformers model.
    Default: true for such a model, unless `head` or `example` is given."""
    decoder_tokens: Count | None = None
    """The length of a decoder's input, outside `generate`. Default: `chunk_size` for text, and else 32."""

    @property
    def makes_own_input(self) -> bool:
        return super().makes_own_input or self.head is not None
