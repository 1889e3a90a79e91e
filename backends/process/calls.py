"""Calls to a worker that mypy checks. They are given the function itself, and send only its name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from inspect import ismethod
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, TypeVar

from stepmark.backends.process import serving

P = ParamSpec("P")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)
OnEvent = Callable[[Any], None]


class WorkerRequest(NamedTuple):
    handle: int | None  # of the object whose method `name` is; None: `name` is "module:function"
    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    keep: bool = False  # whether the result stays in the worker, and only its handle comes back
    timeout: float | None = None
    on_event: OnEvent | None = None


Send = Callable[[WorkerRequest], Any]


@dataclass(frozen=True)
class ByName:
    """Stands for a "module:function", or a method, that is not imported here. mypy can't check its calls."""

    name: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise TypeError(f"{self.name} can only be called in a worker")


def _name(function: Callable[..., object]) -> str:
    if isinstance(function, ByName):
        return function.name
    if ismethod(function) or "<" in getattr(function, "__qualname__", "<"):
        raise TypeError(f"a worker can't import {function!r}; give a function or a class of a module")
    return f"{function.__module__}:{function.__qualname__}"


def _amending(send: Send, **fields: Any) -> Send:
    return lambda request: send(request._replace(**fields))


class Caller(ABC):
    """A worker, or a way to reach one."""

    @abstractmethod
    def send(self, request: WorkerRequest) -> Any: ...

    def call(self, function: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self.send(WorkerRequest(None, _name(function), arguments, keywords))

    def create(self, factory: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs) -> Remote[R]:
        """Keeps what `factory` returns in the worker. It is reached as this caller reaches the worker."""
        return Remote(
            self.send, self.send(WorkerRequest(None, _name(factory), arguments, keywords, keep=True))
        )

    def within(self, timeout: float | None) -> Caller:
        """A call through the result kills the worker after `timeout` seconds."""
        return _Through(_amending(self.send, timeout=timeout))

    def reporting(self, on_event: OnEvent | None) -> Caller:
        """A call through the result hands `on_event` whatever the worker emits."""
        return _Through(_amending(self.send, on_event=on_event))


class _Through(Caller):
    def __init__(self, send: Send) -> None:
        self._send = send

    def send(self, request: WorkerRequest) -> Any:
        return self._send(request)


@dataclass(frozen=True)
class Remote(Generic[T_co]):
    """An object that lives in a worker. A call names its method, as in `call(Session.time_steps, 5)`."""

    send: Send
    handle: int

    def call(
        self, method: Callable[Concatenate[T_co, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> R:
        name = method.name if isinstance(method, ByName) else method.__name__
        return self.send(WorkerRequest(self.handle, name, arguments, keywords))

    def reporting(self, on_event: OnEvent | None) -> Remote[T_co]:
        return Remote(_amending(self.send, on_event=on_event), self.handle)

    def release(self) -> None:
        _Through(self.send).call(serving.release, self.handle)
