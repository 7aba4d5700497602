"""The kinds of measurement. A benchmark's spec names a subclass of `Benchmark`, or a function that builds one."""
