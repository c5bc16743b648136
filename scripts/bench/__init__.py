"""The benchmark. docs/performance.md gives its method; scripts/benchmark runs it."""
