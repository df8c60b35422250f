class ColdthreadError(Exception):
    """`code` names the kind of failure, and `retryable` says whether the same call may work later."""

    def __init__(self, message: str, code: str = "failed", retryable: bool = False) -> None:
        super().__init__(message)
        self.code = code
        self.retryable = retryable


class NotSetUpError(ColdthreadError):
    """The database has no `coldthread.saver_call`, or the saver's role may not call it."""

    def __init__(self, detail: str) -> None:
        super().__init__(
            f"The saver cannot call coldthread.saver_call ({detail}). Run `coldthread init` on the saver's database, "
            "or have an administrator run the output of `coldthread init --print-sql`.",
            "usage",
        )
