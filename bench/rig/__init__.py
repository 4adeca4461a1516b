"""What the benchmarks share: the proxies, the gateways, the loads, and the tables."""

# The proxy has one CPU to itself. The load and the gateway share the other.
LOAD_CPU = 0
PROXY_CPU = 1
