"""The end-to-end tests and the benchmarks start their processes, sidecars and fake gateways with this package.

It needs only Python 3.11's standard library, so that the benchmarks run with no packages installed.
"""

KIB = 1 << 10
MIB = 1 << 20
# A wait fails after this many seconds. Only a run that is going wrong waits so long.
TIMEOUT = 60
