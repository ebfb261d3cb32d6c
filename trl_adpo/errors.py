"""The ways in which a run can fail although its input was sound."""


class TrainingFailedError(RuntimeError):
    """A run diverged or collapsed. A command prints the message and exits with status 1."""
