"""Connections, and the transports that carry out operations on them, blocking and async."""
