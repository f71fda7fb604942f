"""Connections, and the two small drivers that carry out operations on them."""
