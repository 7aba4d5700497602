"""Hydra's part of planning: overrides, presets and YAML files."""
