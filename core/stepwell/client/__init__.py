"""Clients, handles, streams and schedules for any store. `store` is the port that they need."""
