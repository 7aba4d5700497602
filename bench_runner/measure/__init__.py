"""Devices, clocks and memory."""
