"""Turns a plain config into a typed one, or into a message that names the key and the fix."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from bench_runner.errors import UsageError, nearest
from bench_runner.experiment import keys, tree
from bench_runner.experiment.config import Config
from bench_runner.experiment.section import Section
from bench_runner.experiment.tree import Tree


def validate(config: Tree) -> Config:
    for key, value in tree.leaves(config) if tree.MISSING in repr(config) else ():
        if value == tree.MISSING:
            raise UsageError(f"{key} is required. Add {key}=... to the command.")
    try:
        return Config.model_validate(config)
    except ValidationError as error:
        messages = dict.fromkeys(_explain(details, config) for details in error.errors())
        raise UsageError("\n".join(messages)) from None


def sections_of(annotation: Any) -> list[type[Section]]:
    """The sections that a field can hold."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    if get_origin(annotation) in (dict, list):
        return []
    parts = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return [section for part in parts for section in sections_of(part)]


def variant_name(section: type[Section]) -> str | None:
    """The value that selects this class among the alternatives for its place, such as `resnet`."""
    field = section.model_fields.get("source") or section.model_fields.get("kind")
    return get_args(field.annotation)[0] if field else None


def known_keys(config: Tree | None = None, section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """Every valid key; with a config, only those of the variants that it selects."""
    for name, field in section.model_fields.items():
        key = prefix + name
        yield key
        chosen = config and (tree.get(config, f"{key}.source") or tree.get(config, f"{key}.kind"))
        for inner in sections_of(field.annotation):
            if not chosen or variant_name(inner) == chosen:
                yield from known_keys(config, inner, key + ".")


def _explain(details: ErrorDetails, config: Tree) -> str:
    parts = [str(part) for part in details["loc"]]
    if len(parts) > 1 and parts[1] in (tree.get(config, f"{parts[0]}.{tag}") for tag in ("source", "kind")):
        del parts[1]  # pydantic names the variant here
    if tree.is_under(".".join(parts), keys.FREE_FORM):
        parts = parts[:3]  # and here the types that it tried
    elif parts[:1] == ["launcher"]:
        parts = parts[:2]
    if parts[:2] == ["model", "input"] and not isinstance(tree.get(config, "model.input.0"), list | dict):
        del parts[2:3]  # the place in a list that the user did not write
    key, kind, value = ".".join(parts), details["type"], details["input"]
    context = details.get("ctx", {})
    if kind == "extra_forbidden":
        return _unknown_key(key, value, config)
    if kind == "missing":
        return f"{key} is required. Add {key}=... to the command."
    if kind.startswith("union_tag"):
        tag = context["discriminator"].strip("'")
        variants = [str(variant_name(inner)) for inner in sections_of(Config.model_fields[key].annotation)]
        problem = f"={context['tag']} does not exist" if "tag" in context else " is missing from its YAML file"
        return f"{key}.{tag}{problem}. {nearest(context.get('tag', ''), variants)}"
    if kind == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        return f"{key}={_show(value)} is not valid. {nearest(str(value), choices)}"
    reason = str(context["error"]) if kind == "value_error" else details["msg"].replace("Input", "it")
    if kind == "value_error" and isinstance(value, dict) and reason[0].islower() == reason.startswith(key):
        return f"{reason}."
    return f"{key}={_show(value)} is not valid: {reason.rstrip('.')}."


def _unknown_key(key: str, value: Any, config: Tree) -> str:
    while isinstance(value, dict) and len(value) == 1:  # `timng.warmup=1` made a section on the way
        name, value = next(iter(value.items()))
        key = f"{key}.{name}"
    section, _, name = key.rpartition(".")
    if key == "data.path":
        return "data.path needs a kind of data. Add data=image_folder, segmentation_folder, zip, hdf5 or stems."
    if key.startswith("launcher.") and tree.get(config, "launcher.kind") == "local":
        return f"{key} has no effect on this machine. To submit to a cluster, add launcher=slurm."
    known = [candidate for candidate in known_keys(config) if candidate not in ("pins", "snapshot")]
    siblings = [candidate for candidate in known if candidate.rpartition(".")[0] == section]
    same_name = [candidate for candidate in known if candidate.endswith(f".{name}")]
    if same_name and not section:
        return f"Unknown key {key}. Did you mean {' or '.join(same_name)}?"
    hint = nearest(key, siblings or known, most_listed=12)
    if section == "launcher":
        hint += f" For any other sbatch option, write +launcher.additional_parameters.{name}=..."
    if f"{section}.kwargs" in known:
        hint += f" To pass an argument to the model, write +{section}.kwargs.{name}=..."
    return f"Unknown key {key}. {hint}"


def _show(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
    return text if len(text) <= 80 else text[:77] + "..."
