"""The kinds of span among which a script's time is divided."""

# The values of `profile.Phase`, which the script's Python may be too old to import
LOADER = "loader"
TRANSFER = "transfer"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
OTHER = "other"


class Site:
    """One kind of span, such as a model's call from one line."""

    __slots__ = ("extends_body", "gap", "label", "phase")

    def __init__(self, phase: str, label: str, extends_body: bool = False) -> None:
        self.phase = phase
        self.label = label
        # What prepares the next step must stay out of this one's body, or the last step would lack it.
        self.extends_body = extends_body
        # The phase `other` is timed gap by gap, so that samples need only divide each gap among its lines.
        self.gap: Site = self
        if phase != OTHER:
            self.gap = Site(OTHER, label)
