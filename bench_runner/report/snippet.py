from bench_runner.backends.advice import snippet

__all__ = ["snippet"]
