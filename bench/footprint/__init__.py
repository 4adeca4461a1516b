"""The parts of memory.py: a gateway, the sidecar under measurement, and the loads put on it."""

KIB = 1 << 10
MIB = 1 << 20
