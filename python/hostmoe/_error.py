"""The one exception type of hostmoe's own."""

from typing import Literal

Kind = Literal[
    "other",
    "invalid_argument",
    "bad_file",
    "unsupported",
    "unknown_architecture",
    "out_of_memory",
    "shut_down",
    "cancelled",
]


class Error(RuntimeError):
    """A bad file, a bad expert id, or anything else that hostmoe cannot do.

    Branch on `kind`, which is the name of a C++ ErrorKind, and not on the text. A later release may add kinds.
    """

    __module__ = "hostmoe"

    def __init__(self, *args: object, kind: Kind = "other") -> None:
        super().__init__(*args)
        self.kind = kind

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join([*map(repr, self.args), f'kind={self.kind!r}'])})"
