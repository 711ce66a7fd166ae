"""Putting a handler into the calls of another program's function. The handler gets that function and its arguments."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

Handler = Callable[..., Any]

_intercepted: set[tuple[Any, str]] = set()


def around(owner: Any, name: str, handler: Handler) -> None:
    """Wrap a function of a class or a module, together with whatever other packs have wrapped it in."""
    if (owner, name) in _intercepted:
        return
    _intercepted.add((owner, name))
    original = getattr(owner, name)
    if inspect.iscoroutinefunction(handler):

        async def wrapper(*arguments: Any, **options: Any) -> Any:
            return await handler(original, *arguments, **options)

        setattr(owner, name, functools.wraps(original)(wrapper))
    else:
        setattr(owner, name, functools.wraps(original)(lambda *given, **named: handler(original, *given, **named)))


def inside(owner: type, name: str, handler: Handler) -> None:
    """Put the handler into a class's own method, inside whatever other packs have wrapped it in.

    A handler that answers a call itself would skip the wrappers within it, and a wrapper that was made earlier holds
    the method's function and not its name. So the function stays the same object, and its code is exchanged.
    """
    if (owner, name) in _intercepted:
        return
    function = _written_in_the_class(owner, name)
    if function is None or function.__closure__:  # new code has to have as many free variables
        around(owner, name, handler)
        return
    _intercepted.add((owner, name))
    original = FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    vars(original).update(vars(function))
    vars(function)["__wrapped__"] = original  # `inspect` finds the signature there
    function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_handler": functools.partial(handler, original)}
    function.__code__ = _call_the_handler.__code__


def _call_the_handler(*arguments: Any, _handler: Handler, **options: Any) -> Any:
    return _handler(*arguments, **options)


def _written_in_the_class(owner: type, name: str) -> FunctionType | None:
    """Return the function that the class's source defines under this name, even if the class now holds another."""
    namespace = vars(sys.modules[owner.__module__])

    def is_it(each: Any) -> bool:
        is_from_there = type(each) is FunctionType and each.__globals__ is namespace
        return is_from_there and each.__qualname__ == f"{owner.__qualname__}.{name}"

    present = getattr(owner, name)
    function: Any = getattr(present, "__func__", present)  # a class method comes bound
    if is_it(function):
        return function
    gc.unfreeze()  # the search would miss what another pack has frozen
    return next(filter(is_it, gc.get_referrers(namespace)), None)
