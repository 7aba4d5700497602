"""Each layer's time and work, against the measured ceilings of its device."""
