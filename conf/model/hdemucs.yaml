source: demucs
architecture: hdemucs
kwargs: {}
