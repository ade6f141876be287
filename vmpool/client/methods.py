"""Makes a client's methods look, to `help()` and `inspect`, like the ordinary methods that they act as.

Each method's arguments and docstring are written once, in a function that describes the call. That function
takes any owner and returns a `Call`, so its own signature is not the one that a user should see.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, get_args

if TYPE_CHECKING:
    import inspect

C = TypeVar("C", bound=type)


class _LazySignature:
    """Works out a method's signature when it is asked for, because `inspect` is slow to import."""

    def __init__(self, describe: Callable[..., Any], returns: object) -> None:
        self.__wrapped__ = describe
        self._returns = returns

    @property
    def __signature__(self) -> "inspect.Signature":
        import inspect

        signature = inspect.signature(self.__wrapped__)
        owner, *arguments = signature.parameters.values()
        owner = owner.replace(name="self", annotation=owner.empty)
        return signature.replace(parameters=[owner, *arguments], return_annotation=self._returns)


def document(method: Callable[..., Any], describe: Callable[..., Any], returns: object = None) -> None:
    """Gives `method` the docstring and arguments of `describe`. By default it returns the call's result."""
    _owner, *arguments = describe.__annotations__.items()
    annotations = dict(arguments)
    if returns is None:
        result = get_args(annotations["return"])[-1]
        returns = None if result is type(None) else result
    method.__doc__ = describe.__doc__
    method.__annotations__ = {**annotations, "return": returns}
    vars(method)["__wrapped__"] = _LazySignature(describe, returns)


def name_methods(owner: C) -> C:
    """Names each method that went through `document` after the attribute that holds it."""
    for name, member in vars(owner).items():
        if isinstance(getattr(member, "__wrapped__", None), _LazySignature):
            member.__name__ = name
            member.__qualname__ = f"{owner.__name__}.{name}"
    return owner
