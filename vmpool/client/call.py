"""One call to the daemon, described apart from how it is sent."""

from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from vmpool import errors, limits
from vmpool.rpc import wire
from vmpool.rpc.bounds import FrameCheck

T = TypeVar("T")

OnEvent = Callable[[str, Any], object]


class Call(Generic[T]):
    """Holds a method's name and parameters, and knows how to parse its reply."""

    def __init__(
        self,
        method: str,
        parameters: dict[str, Any],
        parse: Callable[[Any], T],
        on_event: OnEvent | None = None,
        closing_events: Iterable[tuple[str, Any]] = (),
        upload: Iterable[bytes] | None = None,
        rewind: Callable[[], bool] = lambda: True,
    ) -> None:
        self.method = method
        self.parameters = {name: value for name, value in parameters.items() if value is not None}
        self.parse = parse
        self.on_event = on_event
        self.closing_events = closing_events
        """These are passed to `on_event` after the daemon's last event."""
        self.upload = upload
        self.rewind = rewind
        """Makes `upload` start over, and says whether it could."""
        self.for_a_model = False
        """Whether the daemon is to make the call without an admin's rights."""

    def request(self, token: str | None, about: dict[str, Any]) -> bytes:
        """Encodes the call as a frame, or raises `BadRequest` if it cannot be sent."""
        uploads = self.upload is not None
        if self.for_a_model:
            about = {**about, "for_a_model": True}
        try:
            request = wire.frame([wire.VERSION, self.method, self.parameters, token, uploads, about])
        except (TypeError, ValueError, OverflowError) as error:
            raise errors.BadRequest(f"Bad {self._unsendable()}: {error}.") from None
        if len(request) > limits.MAX_VALUES:
            # The daemon would hang up in the middle of one that is past a limit.
            FrameCheck(len(request) - 4).advance(request)
        return request

    def upload_frames(self) -> Iterator[bytes]:
        """Yields the frames that follow the request, if the call uploads data."""
        if self.upload is not None:
            yield from map(wire.frame, self.upload)
            yield wire.frame(None)

    def _unsendable(self) -> str:
        """Names the parameter that cannot be encoded."""
        for name, value in self.parameters.items():
            try:
                wire.frame(value)
            except (TypeError, ValueError, OverflowError):
                return name
        return "token"


Steps = Generator[Call[Any], Any, T]
"""Work of several calls. It yields each, and is sent its result. If one fails, it is closed."""


def raw(method: str, **parameters: Any) -> Call[Any]:
    """Builds a call that returns the daemon's result as it is."""
    return Call(method, parameters, lambda result: result)


def void(method: str, **parameters: Any) -> Call[None]:
    """Builds a call that returns nothing."""
    return Call(method, parameters, lambda _: None)


def outcome(reply: list[Any]) -> Any:
    """Returns a reply's result, or raises its error."""
    if reply[0] == wire.ERROR:
        raise errors.from_wire(reply[1])
    return reply[1]
