"""Audio source separation: the models of Demucs, Dora and MSST, and their data."""
