"""Live inputs: cameras, network streams and pipes."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import Refusal

_URL = re.compile(r"([a-z][a-z0-9+.-]+)://?(.*)", re.I | re.S)  # `Path` collapses the two slashes into one.
_SCHEMES = ("rtsp", "rtsps", "rtmp", "rtmps", "http", "https")
_SECRET_IN_PATH = re.compile(r"(pass\w*|pwd|token|key)=.*", re.I | re.S)
# By default, FFmpeg probes a stream for up to five seconds before its first frame.
_FAST_PROBE = {"analyzeduration": "500000", "fpsprobesize": "0"}


@dataclass(frozen=True)
class LiveSource:
    name: str
    """Safe to print and to store."""
    stem: str
    """File name stem of its recordings."""
    address: str = field(repr=False)
    options: Mapping[str, str]
    format: str | None = None
    is_pipe: bool = False

    def __str__(self) -> str:
        return self.name


def _redact_secrets(url_tail: str) -> str:
    """Return a URL's host and path. A password may contain any unescaped character, and may be in the path."""
    userinfo, _, location = url_tail.rpartition("@")
    if re.search("[/?].*=", userinfo, re.S):  # The @ may be inside a secret in the path or query.
        return "hidden"
    return _SECRET_IN_PATH.sub(r"\1=***", re.split("[?#]", location)[0])


def _create_url_source(scheme: str, url_tail: str) -> LiveSource:
    name = f"{scheme}://{(location := _redact_secrets(url_tail))}"
    if scheme not in _SCHEMES:
        raise Refusal(f"{name} is not one of {', '.join(_SCHEMES)}. Pipe it in with FFmpeg, and pass - as the input.")
    protocols = [*_SCHEMES, "tcp", "tls", "udp", "rtp", "crypto", "httpproxy"]  # Keeps playlists from opening files.
    options = _FAST_PROBE | {"protocol_whitelist": ",".join(protocols)}
    if scheme.startswith("rtsp"):
        options["rtsp_flags"] = "prefer_tcp"
    if scheme.endswith("s"):
        import ssl

        ca_file = ssl.get_default_verify_paths().cafile
        options |= {"tls_verify": "1"} | ({"ca_file": ca_file} if ca_file else {})
    stem = re.sub(r"[^\w.]+", "-", location).strip("-.")[:50] or "stream"
    return LiveSource(name, stem, f"{scheme}://{url_tail}", options)


def _create_camera_source(index: int) -> LiveSource:
    name, stem = f"camera {index}", f"camera{index}"
    if sys.platform == "darwin":
        return LiveSource(name, stem, f"{index}:none", _FAST_PROBE | {"framerate": "30"}, "avfoundation")
    if sys.platform == "win32":
        import av

        cameras = [info.name for info in av.enumerate_input_devices("dshow") if "video" in info.media_types]
        if index < len(cameras):
            return LiveSource(name, stem, f"video={cameras[index]}", _FAST_PROBE, "dshow")
    elif Path(device := f"/dev/video{index}").exists():
        return LiveSource(name, stem, device, _FAST_PROBE, "v4l2")
    raise Refusal(f"There is no camera {index}, and no file or directory of that name.")


def _create_pipe_source(name: str, stem: str, protocol: str, target: object) -> LiveSource:
    return LiveSource(name, stem, f"{protocol}:{target}", _FAST_PROBE | {"protocol_whitelist": protocol}, is_pipe=True)


def _parse_input(value: str, is_only_input: bool) -> LiveSource | None:
    if (url := _URL.fullmatch(value)) and not os.path.lexists(value):
        return _create_url_source(url[1].lower(), url[2])
    if value == "-":
        if os.isatty(0):
            raise Refusal("Standard input is a terminal. Pipe a video into it.")
        return _create_pipe_source("-", "stdin", "pipe", 0)
    if not is_only_input:  # With several inputs, a missing directory or a pipe fails alone, and the rest are processed.
        return None
    if value.isdecimal() and not os.path.lexists(value):
        return _create_camera_source(int(value))
    if os.path.exists(value) and Path(value).is_fifo():  # noqa: PTH110
        return _create_pipe_source(value, Path(value).stem, "file", value)
    device = re.fullmatch(r"/dev/video(\d+)", os.path.realpath(value))
    return _create_camera_source(int(device[1])) if device else None


def parse_live_source(inputs: Sequence[str | os.PathLike[str]]) -> LiveSource | None:
    """Return the live source in `inputs`, or None if all of them are files or directories."""
    source = next(filter(None, (_parse_input(os.fspath(value), len(inputs) == 1) for value in inputs)), None)
    if source and len(inputs) > 1:
        raise Refusal(f"{source} is live, so it must be the only input. Run predict once per input.")
    return source
