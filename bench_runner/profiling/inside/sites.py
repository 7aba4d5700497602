"""The places in a script at which a phase begins."""

from types import CodeType, FrameType

from bench_runner.scripts.place import Place, is_users_file, nearest_place

# The values of `profile.Phase`, which the script's Python may be too old to import
LOADER = "loader"
TRANSFER = "transfer"
FORWARD = "forward"
BACKWARD = "backward"
OPTIMIZER = "optimizer"
OTHER = "other"

ZERO_GRAD = "zero_grad"  # a label


class Site:
    """One kind of span from one line, such as a model's call."""

    __slots__ = ("extends_body", "gap", "label", "phase", "place")

    def __init__(self, phase: str, label: str, place: Place) -> None:
        self.phase = phase
        self.label = label
        self.place = place
        # What prepares the next step must stay out of this one's body, or the last step would lack it.
        self.extends_body = phase in (FORWARD, BACKWARD, OPTIMIZER) and label != ZERO_GRAD
        # The phase `other` is timed gap by gap, so that samples need only divide each gap among its lines.
        self.gap: Site = self
        if phase != OTHER:
            self.gap = Site(OTHER, label, place)


class Sites:
    """The sites of a process."""

    def __init__(self) -> None:
        self._sites: dict[tuple[str, str, int, int], Site] = {}
        self._codes: list[CodeType] = []  # They are kept, so that no other gets their ids.

    def at(self, frame: FrameType, phase: str, label: str) -> Site:
        """Returns the site of the user's innermost line, from this frame outwards."""
        found: FrameType | None = frame
        while found is not None and not is_users_file(found.f_code.co_filename):
            found = found.f_back
        found = found or frame
        key = (phase, label, id(found.f_code), found.f_lasti)
        site = self._sites.get(key)
        if site is None:
            self._codes.append(found.f_code)
            site = self._sites.setdefault(key, Site(phase, label, nearest_place(found)))
        return site

    def note_first_model(self, model: Site) -> None:
        """The modules that came before it, such as transforms, prepare a step."""
        for site in list(self._sites.values()):
            if site.phase == FORWARD and site is not model:
                site.extends_body = False
