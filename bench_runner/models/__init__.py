"""The model that is measured: where it comes from, its weights, its inputs, its task and its loss."""
