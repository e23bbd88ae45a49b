"""End-to-end process time for a directory of images: `predict` against a baseline PyTorch loop."""

import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import click
import numpy as np
import psutil
from PIL import Image

from bench.parameters import EXISTING_PATH
from errnet_trt.cli import options
from errnet_trt.cli.output import format_environment, format_table
from errnet_trt.datasets.pairs import find_images
from errnet_trt.images.preprocessing import load_input_pixels, to_model_input
from errnet_trt.measure.environment import describe_environment
from errnet_trt.system.files import write_json


def run_baseline(weights: str, input_directory: str, output_directory: str) -> None:
    """Predict with Pillow and PyTorch FP32, one image at a time."""
    import torch

    from errnet_trt.model.weights import load_network

    device = "cuda" if torch.cuda.is_available() else "cpu"
    network = load_network(weights)[0].to(device)
    Path(output_directory).mkdir(exist_ok=True)
    with torch.no_grad():
        for path in sorted(Path(input_directory).iterdir()):
            pixels, size = load_input_pixels(path)
            mask = network(torch.from_numpy(to_model_input(pixels[None], "float")).to(device))[-1]
            mask = torch.nn.functional.interpolate(mask, size[::-1], mode="bilinear")[0, 0].cpu().numpy()
            Image.fromarray(np.rint(mask * 255).astype(np.uint8)).save(Path(output_directory, f"{path.stem}.png"))


def _measure_process(arguments: list[object]) -> tuple[float, float]:
    """Run Python with `arguments`. Return its duration in seconds and its peak resident memory in MB."""
    start, peak_rss = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak_rss = max(peak_rss, process.memory_info().rss)
        time.sleep(0.02)
    if process.returncode:
        raise click.ClickException(f"{arguments} exited with status {process.returncode}.")
    return time.perf_counter() - start, peak_rss / 1e6


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("dataset", type=EXISTING_PATH)
@click.argument("models", type=EXISTING_PATH, nargs=-1, required=True)
@click.option("--weights", type=EXISTING_PATH, help="The baseline's checkpoint. Without it, the baseline is skipped.")
@click.option("--count", default=100, help="Image count. Images repeat as needed.")
@click.option("--repeats", default=3, help="Interleaved runs per command. The median is reported.")
@options.json
def main(
    dataset: Path, models: tuple[Path, ...], weights: Path | None, count: int, repeats: int, json_path: Path | None
) -> None:
    with tempfile.TemporaryDirectory() as root:
        images, masks = Path(root, "images"), Path(root, "masks")
        images.mkdir()
        for index, path in enumerate(islice(cycle(find_images(dataset, "test")), count)):
            (images / f"{index}{path.suffix}").symlink_to(path)
        script = "import sys, bench.directory; bench.directory.run_baseline(*sys.argv[1:])"
        commands: dict[str, list[object]] = {"plain loop": ["-c", script, weights, images, masks]} if weights else {}
        commands |= {
            model.name: ["-m", "errnet_trt", "-q", "predict", images, "--model", model, "--out", masks]
            for model in models
        }
        runs: dict[str, list[tuple[float, float]]] = {name: [] for name in commands}
        for name in [*commands] * repeats:
            runs[name].append(_measure_process(commands[name]))
            shutil.rmtree(masks)
    medians = {name: [median(values) for values in zip(*samples)] for name, samples in runs.items()}
    baseline_s = next(iter(medians.values()))[0]
    rows = (
        (name, f"{seconds:.2f}", f"{baseline_s / seconds:.1f}×", f"{memory:.0f}")
        for name, (seconds, memory) in medians.items()
    )
    click.echo(format_table([f"{count} photos", "seconds", "speed", "MB"], rows))
    click.echo(format_environment(describe_environment()))
    if json_path:
        results = [{"name": name, "photos": count, "seconds": s, "memory_mb": mb} for name, (s, mb) in medians.items()]
        write_json(json_path, {"results": results, "environment": describe_environment()})


if __name__ == "__main__":
    main()
