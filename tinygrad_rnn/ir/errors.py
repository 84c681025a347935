"""The reason why a function cannot be traced or compiled."""

from ..core.mode import mode


class UntraceableError(BaseException):
    """A function must run eagerly. The message completes the sentence "Its step …".

    It is no `Exception`, and the active tracer keeps it, so that a `try` statement in the traced
    function cannot hide it.
    """

    def __init__(self, reason: str, location: tuple[str, int] | None = None) -> None:
        super().__init__(reason)
        self.location = location  # the file and line, if the traceback does not have them
        getattr(mode.interpreter, "errors", []).append(self)
