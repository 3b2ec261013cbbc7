"""The back ends share these errors."""

from validations.errors import ClusterError


class RefusalError(ClusterError):
    """The server answered with this HTTP error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_denial(self) -> bool:
        """Returns whether credentials or permissions are lacking, which no retry mends."""
        return self.status in (401, 403)


class NotWholeError(ClusterError):
    """The cluster has taken nothing of a sweep, but may take its runs one by one."""
