"""Names a call, so that its caller can pick it up from a later daemon."""

import os
from dataclasses import dataclass


@dataclass
class CallId:
    """Holds a call's name, and offsets into its operation's output."""

    name: str
    sent_ago_s: float | None = None
    """None the first time that the call is sent."""
    delivered: int = 0
    """The caller has all output before this offset."""
    start: int = 0
    """The output before this went to an earlier daemon."""
    position: int = 0
    """The end of the record that is being passed on."""

    @classmethod
    def new(cls) -> "CallId":
        """Returns a random id, for a call whose caller gave none."""
        return cls(os.urandom(8).hex())

    @property
    def is_repeat(self) -> bool:
        return self.sent_ago_s is not None
