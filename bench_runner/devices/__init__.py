"""A back end for each kind of device: its clock, its memory and its switches."""
