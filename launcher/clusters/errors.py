"""The back ends' HTTP clients share this error."""

from validations.errors import ClusterError


class RefusalError(ClusterError):
    """The server answered with this HTTP error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
