"""The one exception that the command line reports without a traceback."""


class KnapsackError(RuntimeError):
    """A failure that the user can mend. The message names the cause and a way out."""

    def __init__(self, message: str, exit_status: int = 1) -> None:
        super().__init__(message)
        self.exit_status = exit_status
