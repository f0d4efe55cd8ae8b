"""Why a request gets no text. Each API words these in its own way."""


class Problem(Exception):
    """`kind` is text-generation-inference's word for it, and `field` the part of the request at fault."""

    status, kind = 500, "generation"

    def __init__(self, message: str, field: str | None = None, status: int | None = None) -> None:
        super().__init__(message)
        self.field, self.status = field, status or self.status


class Invalid(Problem):
    status, kind = 400, "validation"


class TooLong(Invalid):
    """A client may shorten its history, and try again."""


class HungUp(Problem):
    status = 499  # nginx's: it is only ever seen in metrics


class Unavailable(Problem):
    status, kind = 503, "overloaded"
