"""Writes a measured setting as a folder that runs without bench-runner, and checks such a folder.

In the command's process, `export.export_row` drives the whole. It has one worker write each side of the folder
(`writer`), leaves each weight once and only the used code (`finishing`), has other workers verify and time the folder
(`proof`, `benchmark`), and saves the claim (`record`).
"""
