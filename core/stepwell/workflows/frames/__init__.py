"""A workflow's locals as stored JSON, with shared objects kept shared.

Each local is a key of the run's state: `$total`. A number, a short text and the like stand there
as they are. Any other object is a *cell* under a key of its own, `#3`, and `[3]` refers to it.
A cell is a list: the name of its form, and then its parts. So a change to one object is a small
patch to one key, and no reader needs the workflow's code to fold a history.
"""
