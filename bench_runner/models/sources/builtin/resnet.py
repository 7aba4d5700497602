import bench_runner.models.sources.builtin.build  # noqa: F401
