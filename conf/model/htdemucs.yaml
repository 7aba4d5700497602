source: demucs
architecture: htdemucs
kwargs: {}
