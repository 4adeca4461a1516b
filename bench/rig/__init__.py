"""This package has the benchmarks' loads, peers and tables. It starts its processes with tests/harness."""

# The proxy has one CPU to itself. The load and the gateway share the other.
LOAD_CPU = 0
PROXY_CPU = 1
