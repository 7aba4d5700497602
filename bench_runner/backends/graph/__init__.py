"""Captures a model as a graph, guards it, and cuts it into the parts that a runtime takes."""
