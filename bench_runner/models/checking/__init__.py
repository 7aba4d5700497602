"""The part of verification that runs beside the model: its made-up weights, what it can see, and the comparison."""
