"""The failure that pinfold explains to its user, and the exit statuses that it reserves."""

EXIT_TIME_LIMIT = 124
EXIT_FAILURE = 125
EXIT_REFUSED = 126
EXIT_MISSING = 127


class PinfoldError(Exception):
    """A failure that the user is told of, without a traceback. The message gives the cause and the fix."""

    def __init__(self, message: str, status: int = EXIT_FAILURE) -> None:
        super().__init__(message)
        self.status = status
