"""Counts an MP3 file's frames. libsndfile reads a file that is joined or cut as a shorter one, and says nothing."""

import mmap
from dataclasses import dataclass
from pathlib import Path

# Layer III, by whether it is MPEG-1.
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES = (44100, 48000, 32000, 0)
_RATE_DIVISORS = {3: 1, 2: 2, 0: 4}  # by the version's bits: MPEG-1, 2 and 2.5
_MPEG_1 = 3
_ID3V1_BYTES = 128


@dataclass(frozen=True)
class Mp3Frames:
    found: int
    stated: int | None  # by a Xing or Info header, which is not among them
    ends_within_a_frame: bool

    @property
    def is_cut_short(self) -> bool:
        return self.ends_within_a_frame or self.found < (self.stated or 0) - 1

    @property
    def is_joined(self) -> bool:
        return self.stated is not None and self.found > self.stated + 1


def count_frames(path: str) -> Mp3Frames:
    count = 0
    stated = None
    offset = 0
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while offset < len(data):
            head = data[offset : offset + 48]
            size = _frame_bytes(head)
            is_frame = size and (not count or _is_boundary(data[offset + size : offset + size + 4]))
            xing_offset = max(head.find(b"Xing"), head.find(b"Info"))
            if is_frame and not count and stated is None and xing_offset > 0:
                if head[xing_offset + 7] & 1:  # It states the number of frames.
                    stated = int.from_bytes(head[xing_offset + 8 : xing_offset + 12])
            elif is_frame:
                count += 1
            elif head.startswith(b"ID3") and len(head) >= 10:
                size = 10 + sum(byte << 7 * power for power, byte in enumerate(reversed(head[6:10])))
            elif head.startswith(b"TAG"):
                size = _ID3V1_BYTES
            else:  # Another kind of tag, which ends where a frame may start.
                next_sync = data.find(b"\xff", offset + 1)
                size = (len(data) if next_sync < 0 else next_sync) - offset
            offset += size
            if is_frame and offset > len(data):
                return Mp3Frames(count, stated, ends_within_a_frame=True)
    return Mp3Frames(count, stated, ends_within_a_frame=False)


def _frame_bytes(head: bytes) -> int:
    """The size of the frame that starts with these bytes, or 0 if none does."""
    if len(head) < 4 or head[0] != 0xFF or head[1] & 0xE6 != 0xE2:
        return 0
    version = head[1] >> 3 & 3
    if version not in _RATE_DIVISORS:
        return 0
    kilobits = _KILOBITS[version == _MPEG_1][head[2] >> 4]
    rate = _RATES[head[2] >> 2 & 3] // _RATE_DIVISORS[version]
    if not (kilobits and rate):
        return 0
    scale = 144_000 if version == _MPEG_1 else 72_000
    padding = head[2] >> 1 & 1
    return scale * kilobits // rate + padding


def _is_boundary(head: bytes) -> bool:
    return len(head) < 4 or bool(_frame_bytes(head)) or head.startswith((b"ID3", b"TAG", b"APET", b"LYRI", bytes(4)))
