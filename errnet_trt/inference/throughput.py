"""The scheduler for directories, clips and Ray: the stages overlap on every core, in order and in bounded memory."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import batched, chain

from ..backends.base import NonFiniteOutput, Runner
from ..errors import Refusal
from ..images.preprocessing import ImageSource, load_upright_pixels, preprocess_image
from ..system.parallel import map_ordered
from .latency import DynamicBatcher
from .options import PredictOptions
from .prediction import Prediction
from .smoothing import Smoother
from .stages import Request, call_catching_errors, create_request, get_batch_size, get_result, infer_batch, smooth_maps
from .tiles import TileGrid

_MAX_TILED_IMAGES = 2
"""One is decoded or rendered while the other's tiles run."""


def map_predictions[T, R](
    runner: Runner,
    items: Iterable[T],
    load_image: Callable[[T], ImageSource],
    postprocess: Callable[[T, Prediction], R],
    options: PredictOptions,
    batcher: DynamicBatcher | None = None,
    get_stream_count: Callable[[], int] = lambda: 1,
) -> Generator[R | Refusal, None, None]:
    """Yield `postprocess(item, prediction)` for each item in order, or the `Refusal` that a stage raised for it.

    Concurrent calls share batches through one `batcher`, and divide the items in flight by `get_stream_count()`.
    """
    smoother = Smoother(options.smooth)

    def process_tiled(item: T) -> R | Refusal:
        return call_catching_errors(item, lambda: postprocess(item, predict_tiled(runner, load_image(item), options)))

    def preprocess_item(item: T) -> tuple[T, Request | Refusal]:
        return item, call_catching_errors(
            item, lambda: create_request(partial(load_image, item), runner.info.input, options)
        )

    def infer_items(batch: tuple[tuple[T, Request | Refusal], ...]) -> list[tuple[T, Prediction | Refusal]]:
        results = iter(infer_batch(runner.run, [request for _, request in batch if isinstance(request, Request)]))
        return [(item, next(results) if isinstance(request, Request) else request) for item, request in batch]

    def infer_shared(entry: tuple[T, Request | Refusal]) -> list[tuple[T, Prediction | Refusal]]:
        assert batcher
        item, request = entry
        try:
            return [(item, batcher.submit_request(request).result() if isinstance(request, Request) else request)]
        except NonFiniteOutput as error:
            return [(item, error)]

    def smooth_items(entries: Iterable[tuple[T, Prediction | Refusal]]) -> Iterator[tuple[T, Prediction | Refusal]]:
        for item, result in entries:
            yield item, result if isinstance(result, Refusal) else smooth_maps(smoother, result)

    def postprocess_item(entry: tuple[T, Prediction | Refusal]) -> R | Refusal:
        item, result = entry
        if isinstance(result, Refusal):
            return NonFiniteOutput(f"{item}: {result}") if isinstance(result, NonFiniteOutput) else result
        # A copy, so that its full-size views are freed at once instead of waiting in the queue.
        return call_catching_errors(item, lambda: postprocess(item, replace(result)))

    if options.tile:
        yield from map_ordered(process_tiled, items, _MAX_TILED_IMAGES)
        return
    batch_size = get_batch_size(runner, options.batch)
    with (
        closing(map_ordered(preprocess_item, items, None, get_stream_count)) as requests,
        closing(
            map_ordered(infer_shared, requests, runner.concurrency * batch_size, get_stream_count)
            if batcher
            else map_ordered(infer_items, batched(requests, batch_size), runner.concurrency)
        ) as batches,
    ):
        yield from map_ordered(postprocess_item, smooth_items(chain.from_iterable(batches)), None, get_stream_count)


def predict_tiled(runner: Runner, image: ImageSource, options: PredictOptions) -> Prediction:
    """Blend the maps of overlapping tiles. Only the image, the blended maps and a few batches are in memory."""
    assert options.tile
    pixels = load_upright_pixels(image)
    grid = TileGrid(pixels, options.tile, options.outputs)
    with closing(
        map_predictions(runner, grid.tiles, grid.crop_tile, grid.weight_maps, replace(options, tile=None))
    ) as results:
        maps = grid.blend_maps(map(get_result, results))
    return Prediction(maps, preprocess_image(pixels)[1], options, lambda: pixels)
