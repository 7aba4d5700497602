source: demucs
architecture: demucs
kwargs: {}
