"""Attempts at a workflow's awaits, and what else needs its compiled code."""
