"""Ctrl-C and SIGTERM, while there are processes to clean up."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType


@contextmanager
def _handling(
    number: signal.Signals, handler: Callable[[int, FrameType | None], object]
) -> Iterator[None]:
    previous = signal.getsignal(number)
    # Only the main thread can set a handler, and one set from C cannot be put back.
    if previous is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@contextmanager
def sigterm_exits() -> Iterator[None]:
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    terminated = False

    def terminate(number: int, _: FrameType | None) -> None:
        nonlocal terminated
        terminated = True
        sys.exit(128 + number)

    try:
        with _handling(signal.SIGTERM, terminate):
            yield
    finally:
        # Raised inside `ray.get`, the first SystemExit comes out with status 1.
        if terminated:
            sys.exit(128 + signal.SIGTERM)


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Hold Ctrl-C and SIGTERM back during steps that cannot be undone when half done."""
    received: list[int] = []

    def hold(number: int, _: FrameType | None) -> None:
        received.append(number)

    try:
        with _handling(signal.SIGINT, hold), _handling(signal.SIGTERM, hold):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


@contextmanager
def interrupts_noted() -> Iterator[Callable[[], None]]:
    """Native code can swallow a KeyboardInterrupt. What this yields raises it again."""
    noted = False

    def note(_number: int, _: FrameType | None) -> None:
        nonlocal noted
        noted = True
        raise KeyboardInterrupt

    def check_interrupt() -> None:
        if noted:
            raise KeyboardInterrupt

    usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with _handling(signal.SIGINT, note) if usual else nullcontext():
        yield check_interrupt
        check_interrupt()
