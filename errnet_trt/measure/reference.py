"""Reference outputs for parity checks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..artifacts.accuracy import Difference, Limits
from ..backends.base import NonFiniteOutput, Outputs, Runner, concatenate_outputs
from ..datasets.samples import Sample, load_sample_pixels
from ..system.progress import create_progress_bar, log, track_progress
from .compare import Comparison


@dataclass(frozen=True)
class Reference:
    """A runner's outputs on a few dozen samples, computed once for all the models that are compared with them."""

    samples: Sequence[Sample | str]
    pixels: np.ndarray
    outputs: Outputs

    @classmethod
    def from_runner(cls, runner: Runner, samples: Sequence[Sample]) -> "Reference":
        pixels = np.stack(list(load_sample_pixels(samples)))
        return cls(
            samples,
            pixels,
            concatenate_outputs([runner.run_pixels(image[None]) for image in track_progress(pixels, "Reference")]),
        )

    def _iterate_batches(self, batch_size: int) -> Iterator[slice]:
        """Yield a batch of one image, then batches of `batch_size`: an engine uses different kernels for the two."""
        yield slice(0, 1)
        yield from (slice(start, start + batch_size) for start in range(1, len(self.samples), batch_size))

    def _run_batch(self, runner: Runner, batch: slice) -> Outputs:
        """Run `batch`. A graph that resizes its input receives full-size images, so that its resize is checked too."""
        samples = self.samples[batch]
        if runner.info.input == "photo" and all(isinstance(sample, Sample) for sample in samples):
            return concatenate_outputs(
                [runner.run(sample.load_full_size_pixels()[None]) for sample in samples if isinstance(sample, Sample)]
            )
        return runner.run_pixels(self.pixels[batch])

    def update_comparison(self, comparison: Comparison, runner: Runner) -> None:
        with create_progress_bar(Path(runner.name).name, len(self.samples)) as progress:
            for batch in self._iterate_batches(min(runner.max_batch, 32 if runner.gpu else 3)):
                names = [str(sample) for sample in self.samples[batch]]
                expected = {name: maps[batch] for name, maps in self.outputs.items()}
                try:
                    comparison.add_batch(names, self._run_batch(runner, batch), expected)
                except NonFiniteOutput as error:
                    log.warning("%s", error)
                    comparison.nan_outputs = runner.info.outputs
                    return
                progress.update(len(names))

    def compare_runner(self, runner: Runner, limits: Limits | None = None) -> dict[str, Difference]:
        comparison = Comparison()
        self.update_comparison(comparison, runner)
        return comparison.compute_differences(limits or runner.info.limits)
