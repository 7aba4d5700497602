"""Turns a command's overrides and YAML files into plain configs, with Hydra."""
