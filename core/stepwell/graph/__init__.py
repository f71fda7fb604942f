"""Flows as users declare them, and the graphs that they compile to."""
