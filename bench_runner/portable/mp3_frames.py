"""Counts an MP3 file's frames. libsndfile reads a file that is joined or cut as a shorter one, and says nothing."""

import mmap
from dataclasses import dataclass
from pathlib import Path

# Layer III, by whether it is MPEG-1.
_KILOBITS = {
    True: (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0),
    False: (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0),
}
_RATES, _DIVISORS = (44100, 48000, 32000, 0), {3: 1, 2: 2, 0: 4}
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
    found, stated, place = 0, None, 0
    with Path(path).open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while place < len(data):
            head = data[place : place + 48]
            size = _frame_bytes(head)
            is_frame = size and (not found or _is_boundary(data[place + size : place + size + 4]))
            if is_frame and not found and stated is None and (tag := max(head.find(b"Xing"), head.find(b"Info"))) > 0:
                stated = int.from_bytes(head[tag + 8 : tag + 12]) if head[tag + 7] & 1 else None
            elif is_frame:
                found += 1
            elif head.startswith(b"ID3") and len(head) >= 10:
                size = 10 + sum(byte << 7 * power for power, byte in enumerate(reversed(head[6:10])))
            elif head.startswith(b"TAG"):
                size = _ID3V1_BYTES
            else:  # Another kind of tag.
                size = (data.find(b"\xff", place + 1) % (len(data) + 1)) - place
            place += size
            if is_frame and place > len(data):
                return Mp3Frames(found, stated, ends_within_a_frame=True)
    return Mp3Frames(found, stated, ends_within_a_frame=False)


def _frame_bytes(head: bytes) -> int:
    """0 if no frame starts there."""
    if len(head) < 4 or head[0] != 0xFF or head[1] & 0xE6 != 0xE2 or (version := head[1] >> 3 & 3) not in _DIVISORS:
        return 0
    kilobits, rate = _KILOBITS[version == 3][head[2] >> 4], _RATES[head[2] >> 2 & 3] // _DIVISORS[version]
    if not (kilobits and rate):
        return 0
    return (144_000 if version == 3 else 72_000) * kilobits // rate + (head[2] >> 1 & 1)


def _is_boundary(head: bytes) -> bool:
    return len(head) < 4 or bool(_frame_bytes(head)) or head.startswith((b"ID3", b"TAG", b"APET", b"LYRI", bytes(4)))
