source: custom
target: ???
kwargs: {}
