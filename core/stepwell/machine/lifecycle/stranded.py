"""Why a run cannot move to another version of its flow."""


class Stranded(Exception):
    """The text says why, and holds none of the run's values."""
