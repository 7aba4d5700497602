"""Past Demucs experiments, by their Dora signature."""
