"""Places the labels of a figure's points, so that they hide no point and no other label."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

_DISTANCES_PT = (4, 10, 18, 28, 40)
_DIAGONALS = ((1, 1), (-1, 1), (1, -1), (-1, -1))  # where a footnote's mark is clear of lines and error bars
_DIRECTIONS = ((1, 0), (-1, 0), (0, 1), (0, -1), *_DIAGONALS)
_LONGEST_MARK = 3
_MARKER_RADIUS_PT = 3
_LOOK: dict[str, Any] = {"textcoords": "offset points", "fontsize": 6, "ha": "center", "va": "center"}
_LEADER = {"arrowstyle": "-", "linewidth": 0.4, "color": "#777777", "shrinkA": 0, "shrinkB": 2}


def label_points(axes: Axes, points: Sequence[tuple[tuple[float, float], str]]) -> None:
    """Puts each text at the nearest place within the axes where it hides the least. A point may have no text."""
    px_per_pt = axes.figure.dpi / 72
    centres = [axes.transData.transform(place) for place, _ in points]
    taken = [Bbox([centre, centre]).padded(_MARKER_RADIUS_PT * px_per_pt) for centre in centres]
    frame = axes.get_window_extent()
    for place, text in points:
        if not text:
            continue
        trial = axes.annotate(text, place, xytext=(0, 0), **_LOOK)
        box = trial.get_window_extent()
        trial.remove()

        options: list[tuple[bool, int, int, int, float, float]] = []
        for distance in _DISTANCES_PT:
            for right, up in _DIRECTIONS if len(text) > _LONGEST_MARK else _DIAGONALS:
                dx = right * (distance * px_per_pt + box.width / 2)
                dy = up * (distance * px_per_pt + box.height / 2)
                moved = box.translated(dx, dy)
                is_outside = not (frame.contains(*moved.min) and frame.contains(*moved.max))
                options.append((is_outside, moved.count_overlaps(taken), distance, len(options), dx, dy))
        _, _, distance, _, dx, dy = min(options)
        taken.append(box.translated(dx, dy).padded(px_per_pt))
        leader = _LEADER if distance > _DISTANCES_PT[0] else None
        axes.annotate(text, place, xytext=(dx / px_per_pt, dy / px_per_pt), arrowprops=leader, **_LOOK)
