"""Workflows: async functions, compiled so that they can be entered again at any durable await.

Each await is a node. Its attempt runs the step, enters the function at that await with the stored
locals, and goes on to the next one. `compiler` rewrites the function, and `frames` stores locals.
"""
