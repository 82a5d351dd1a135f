"""Forward passes that pause at every event, so that all batches reach a layer before any goes through it.

The model's own `forward` does the running, whatever it holds between its layers.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from greenlet import GreenletExit, getcurrent, greenlet

from prunecli.recovery.events import Entry, Event, Exit, Listener, Norm, Use


class Place(NamedTuple):
    kind: type
    name: str
    start: float


class Walk:
    """`event` is where it stands, and None before its first advance and once it has ended with a `result`."""

    def __init__(self, run: Callable[[Listener], Any], device: torch.device) -> None:
        self.event: Event | None = None
        self.place: Place | None = None
        self.result: Any = None
        self._device = device.type

        def whole(_: Any) -> None:
            self.result = run(self._pause)

        self._greenlet = greenlet(whole)

    def _pause(self, event: Event) -> Any:
        # Greenlets share a thread, and with it the autocast setting.
        was_on, dtype = torch.is_autocast_enabled(self._device), torch.get_autocast_dtype(self._device)
        torch.set_autocast_enabled(self._device, False)
        self.event, self.place = event, Place(type(event), event.name, event.start if isinstance(event, Use) else 0.0)
        try:
            return getcurrent().parent.switch()  # type: ignore[union-attr]
        finally:
            torch.set_autocast_enabled(self._device, was_on)
            torch.set_autocast_dtype(self._device, dtype)

    def advance(self, reply: Any = None) -> None:
        self.event = self.place = None
        _Shield.apply(lambda: self._greenlet.switch(reply))

    def close(self) -> None:
        self.event = self.place = None
        with suppress(Exception):  # what the model's code raises as it is unwound
            _Shield.apply(lambda: self._greenlet.throw(GreenletExit))


class _Shield(torch.autograd.Function):
    """A paused pass is inside a torch call, which has set the thread's warning handler and maybe its grad
    mode. Switching inside another such call puts both back."""

    @staticmethod
    def forward(context: Any, switch: Callable[[], Any]) -> None:
        switch()


def stations(walks: Sequence[Walk], order: Mapping[str, int]) -> Iterator[tuple[Place, list[Walk]]]:
    """The next place and the walks that stand at it, which the caller advances. `walks` may change meanwhile.

    Walks part only where the model branches on values. Those further behind go first, so that they meet again.
    """
    owners = {_owner(name): index for name, index in reversed(list(order.items()))}

    def rank(place: Place) -> tuple[float, ...]:
        # A stack of experts is used one expert after another, each with all its weights.
        owner = owners.get(_owner(place.name), 0) if place.kind in (Use, Norm) else 0
        return place.kind is Entry, place.kind is Exit, owner, place.start, order.get(place.name, 0)

    while places := [walk.place for walk in walks if walk.place]:
        first = min(dict.fromkeys(places), key=rank)
        yield first, [walk for walk in walks if walk.place == first]


def _owner(name: str) -> str:
    return name.rpartition(".")[0]
