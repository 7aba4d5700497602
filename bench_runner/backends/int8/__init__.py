"""Quantizes a model, and keeps its sensitive layers in float."""
