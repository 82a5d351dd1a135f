"""A forward pass that pauses at every event. The model's own `forward` runs, whatever it holds between its layers."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from greenlet import GreenletExit, getcurrent, greenlet

from prunecli.calibrate.forward.events import Event, Listener, Use


class Place(NamedTuple):
    """Where in the model an event happens."""

    kind: type
    name: str
    start: float


class Coroutine:
    """`event` is where it stands, and None before its first advance and once it has ended with a `result`."""

    def __init__(self, run: Callable[[Listener], Any], device: torch.device) -> None:
        self.event: Any = None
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
        """Run on to the next event. At a block's exit, a `reply` replaces its output."""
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
