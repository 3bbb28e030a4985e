"""Lets Ctrl-C stop a loop that would never end.

Python handles a signal only on the main thread, and only between its own instructions. So such a call runs on
another thread, and the main one sets a word that the loop looks at.
"""

import contextlib
import threading
from collections.abc import Callable

import numpy as np

from .device import ELEMENT_TYPES, borrow_on_host
from .native import rt


class StopWord:
    def __init__(self) -> None:
        self._word = np.zeros(16, np.int32)
        buffer = borrow_on_host(self._word.ctypes.data, self._word.nbytes)
        self.view = rt.HalBufferView(buffer, (1,), ELEMENT_TYPES["i32"])

    def run(self, call: Callable[[], None]) -> None:
        self._word[0] = 0
        if threading.current_thread() is not threading.main_thread():
            return call()
        failures: list[BaseException] = []
        is_done = threading.Event()

        def work() -> None:
            try:
                call()
            except BaseException as failure:
                failures.append(failure)
            finally:
                is_done.set()

        thread = threading.Thread(target=work, name="fxkiln-call", daemon=True)
        try:
            thread.start()
            is_done.wait()
        except BaseException:
            self._word[0] = 1
            # The call uses the caller's memory, so nothing may cut this wait short.
            while thread.ident is not None and not is_done.is_set():
                with contextlib.suppress(KeyboardInterrupt):
                    is_done.wait()
            raise
        if failures:
            raise failures.pop()
