"""The error that the executor raises."""


class ExecutionError(AssertionError):
    """A kernel did what is undefined on a GPU, or uses PTX that the executor does not model."""
