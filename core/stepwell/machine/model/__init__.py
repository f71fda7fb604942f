"""The values that the machine works on: a run, its events, commands, messages and moments."""
