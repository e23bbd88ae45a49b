"""Loads the installed TensorRT library and reports its errors."""

import importlib
import os
from collections import deque
from functools import cache
from importlib.util import find_spec
from typing import Any

from ...errors import Refusal, Unavailable
from ...system.cuda import Gpu
from ...system.install import get_install_command

LIBRARY_NAMES = ("tensorrt", "tensorrt_rtx")


def get_full_library_remedy() -> str:
    return f"On a data-centre GPU use the full TensorRT. Run: {get_install_command('tensorrt')}"


class Library:
    """One instance per library, since TensorRT retains its first logger for the lifetime of the process."""

    def __init__(self, name: str) -> None:
        self.name, self.is_rtx = name, name == "tensorrt_rtx"
        try:
            self.api: Any = importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise Unavailable(f"{name} is installed but does not load: {error}. Install it again.") from None
        self.version: str = self.api.__version__
        self.release = tuple(int(part) for part in self.version.split(".")[:2])
        if not self.is_rtx and self.release < (10, 3):
            raise Unavailable(
                f"tensorrt must be 10.3 or later, got {self.version}. Run: {get_install_command('tensorrt')}"
            )
        self.errors: deque[str] = deque(maxlen=20)
        library, logger_base = self, self.api.ILogger

        class Logger(logger_base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(logger_base.ERROR):
                    library.errors.append(message)

        self.logger = Logger()

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def pop_first_error(self) -> str:
        """Return the first logged error and clear the log. Later errors are consequences of the first."""
        message = " ".join(self.errors[0].split())[:400] if self.errors else "no error was logged"
        self.errors.clear()
        return message

    def check_result[T](self, result: T | None, action: str, remedy: str = "") -> T:
        """Return `result`, or raise `Refusal` naming `action` if it is None or False, TensorRT's failure values."""
        if result is None or result is False:
            raise Refusal(f"{self} could not {action}: {self.pop_first_error()}\n{remedy}".strip())
        return result

    def create_object(self, class_name: str) -> Any:
        """Instantiate `class_name`, which is "Builder" or "Runtime"."""
        try:
            return getattr(self.api, class_name)(self.logger)
        except TypeError:  # The bindings raise this when the library returns a null pointer.
            remedy = "Its CUDA 13 build needs driver 580 or later. Run: errnet-trt doctor"
            raise Unavailable(f"{self} could not start: {self.pop_first_error()}\n{remedy}") from None

    def check_gpu_support(self, gpu: Gpu) -> None:
        if self.is_rtx and self.release >= (1, 7) and gpu.capability == 90:
            raise Unavailable(
                f"{self} does not load engines on {gpu.name} (compute capability 9.0). {get_full_library_remedy()}"
            )


def list_installed_libraries() -> list[str]:
    return [name for name in LIBRARY_NAMES if find_spec(name)]


@cache
def _load_library(name: str) -> Library:
    return Library(name)


def get_library(name: str | None = None) -> Library:
    """Return the library `name`, defaulting to ERRNET_TRT_LIBRARY and then to the first installed one."""
    name = name or os.environ.get("ERRNET_TRT_LIBRARY")
    if matches := [candidate for candidate in list_installed_libraries() if name in (None, candidate)]:
        return _load_library(matches[0])
    extras = {"tensorrt": "tensorrt", "tensorrt_rtx": "rtx"}
    commands = ", or ".join(
        get_install_command(extras[candidate]) for candidate in ([name] if name in extras else LIBRARY_NAMES)
    )
    raise Unavailable(f"{name or 'TensorRT'} is not installed. Run: {commands}")
