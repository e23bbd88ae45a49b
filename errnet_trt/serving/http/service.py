"""Computes the server's responses, with the same stages as `predict`."""

import asyncio
import base64
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from fastapi import HTTPException

from ...backends.base import Runner
from ...contract import OUTPUT_DESCRIPTIONS
from ...errors import Refusal
from ...images import png
from ...images.decoding import EncodedImage
from ...images.preprocessing import to_gray_levels
from ...images.rendering import limit_size
from ...inference.latency import DynamicBatcher
from ...inference.options import PredictOptions
from ...inference.prediction import Prediction
from ...inference.stages import call_catching_errors, get_result
from ...system.progress import log

_PREVIEW_SIDE = 1280


def _to_data_url(pixels: np.ndarray) -> str:
    return "data:image/png;base64," + base64.b64encode(png.encode_png(pixels)).decode()


def _render_preview(prediction: Prediction, milliseconds: float) -> dict[str, Any]:
    """The preview includes the photo, since browsers decode neither HEIC nor TIFF."""
    width, height = prediction.canvas.size
    size = limit_size((width, height), _PREVIEW_SIDE)
    outputs = [
        {
            "name": name,
            "meaning": OUTPUT_DESCRIPTIONS[name],
            "image": _to_data_url(to_gray_levels(prediction.canvas.fit_map(values, size))),
        }
        for name, values in prediction.maps.items()
    ]
    photo = _to_data_url(cv2.resize(prediction.pixels, size, interpolation=cv2.INTER_AREA))
    return {"width": width, "height": height, "milliseconds": milliseconds, "photo": photo, "outputs": outputs}


class PredictionService:
    """Decoding and rendering run on `executor`, and the network in `batcher`, so the event loop only moves bytes."""

    def __init__(self, runner: Runner, batcher: DynamicBatcher, executor: Executor) -> None:
        self._runner, self._batcher, self._executor = runner, batcher, executor

    def describe_model(self) -> dict[str, Any]:
        runner = self._runner
        return {
            "model": Path(runner.name).name,
            "precision": runner.info.precision,
            "runtime": runner.runtime,
            "device": runner.gpu.name if runner.gpu else "CPU",
            "outputs": runner.info.outputs,
        }

    async def _run_in_executor[R](self, function: Callable[[], R]) -> R:
        return get_result(await asyncio.wrap_future(self._executor.submit(call_catching_errors, "The photo", function)))

    async def _predict(self, photo: EncodedImage, options: PredictOptions) -> Prediction:
        self._runner.info.require_outputs(Path(self._runner.name).name, options.outputs)
        future = await self._run_in_executor(partial(self._batcher.submit, photo, options))
        try:
            return await asyncio.wrap_future(future)
        except Refusal as refusal:  # The client is not at fault, and the message may hold a path.
            log.error("%s", refusal)
            raise HTTPException(500, "The model failed. The server's log has the cause.") from None

    async def _compute_view[R](
        self, photo: EncodedImage, options: PredictOptions, view: Callable[[Prediction], R]
    ) -> R:
        def compute_view(prediction: Prediction) -> R:
            with prediction.reserve_memory():
                return view(replace(prediction))  # A copy, whose full-size views are freed within the reservation.

        return await self._run_in_executor(partial(compute_view, await self._predict(photo, options)))

    async def render_png(self, photo: EncodedImage, options: PredictOptions) -> bytes:
        return await self._compute_view(
            photo, options, lambda prediction: png.encode_png(prediction.render_image(*options.kinds))
        )

    async def list_objects(self, photo: EncodedImage, options: PredictOptions) -> dict[str, Any]:
        return await self._compute_view(photo, options, Prediction.to_record)

    async def create_preview(self, photo: EncodedImage) -> dict[str, Any]:
        start_time = time.perf_counter()
        prediction = await self._predict(photo, PredictOptions(raw_outputs=self._runner.info.outputs))
        milliseconds = round((time.perf_counter() - start_time) * 1e3, 1)
        return await self._run_in_executor(partial(_render_preview, prediction, milliseconds))
