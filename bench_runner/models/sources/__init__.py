"""Model sources. Each is a folder with its spec, and a function that builds a `Model` from it."""
