source: hydra
config: ???
kwargs: {}
