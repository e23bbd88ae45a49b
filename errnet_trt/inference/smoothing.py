"""Temporal smoothing of a video's maps."""

import cv2
import numpy as np

from ..backends.base import Outputs
from ..contract import INPUT_SIZE

_GRID = np.dstack(np.meshgrid(*[np.arange(INPUT_SIZE, dtype=np.float32)] * 2))
_MATCH_LEVEL, _MISMATCH_LEVEL = 5, 10
"""A patch's mean gray-level difference from the warped previous frame at which its history has weight 1, and 0."""


class Smoother:
    """A running mean of the maps over about `frame_count` frames, warped by optical flow so that it does not lag.

    It resets wherever a frame does not match the previous one: at a scene cut, and at a disocclusion.
    It uses no later frame, so it adds no latency.
    """

    def __init__(self, frame_count: int) -> None:
        self._frame_count = frame_count
        self._flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
        self._gray: np.ndarray | None = None
        self._counts = np.ones((INPUT_SIZE, INPUT_SIZE), np.float32)
        """The number of frames in each pixel's mean."""
        self._means: Outputs = {}

    def __call__(self, pixels: np.ndarray, maps: Outputs) -> Outputs:
        """Return the smoothed `maps` of the next frame. `pixels` is that frame, resized to 352×352."""
        if self._frame_count == 1:
            return maps
        gray = cv2.GaussianBlur(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), (5, 5), 0)
        if self._gray is not None:
            coordinates = _GRID + self._flow.calc(gray, self._gray, None)  # type: ignore[call-overload]

            def warp_map(previous: np.ndarray, border: int = cv2.BORDER_REPLICATE) -> np.ndarray:
                return cv2.remap(previous, coordinates, None, cv2.INTER_LINEAR, borderMode=border)

            difference = cv2.blur(cv2.absdiff(gray, warp_map(self._gray)).astype(np.float32), (21, 21))
            confidence = np.clip((_MISMATCH_LEVEL - difference) / (_MISMATCH_LEVEL - _MATCH_LEVEL), 0, 1)
            self._counts = np.minimum(confidence * warp_map(self._counts, cv2.BORDER_CONSTANT) + 1, self._frame_count)
            decay = 1 - 1 / self._counts
            maps = {name: values + decay * (warp_map(self._means[name]) - values) for name, values in maps.items()}
        self._gray, self._means = gray, maps
        return maps
