"""Throughput of `serve` under wrk, against `predict` on copies of the same image. Startup time is excluded."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import click

from bench.parameters import EXISTING_PATH
from errnet_trt.cli.output import format_environment, format_table
from errnet_trt.measure.environment import describe_environment
from errnet_trt.workflows.predict import predict

_WRK_SCRIPT = 'wrk.method = "POST"\nwrk.body = io.open({}, "rb"):read("*a")\n'


def _measure_predict(image: Path, model: Path, count: int) -> float:
    with tempfile.TemporaryDirectory() as root:
        copies = [shutil.copyfile(image, Path(root, f"{index}{image.suffix}")) for index in range(count + 4)]
        startup_s = predict(copies[:4], Path(root, "startup"), model=model).seconds
        return count / (predict(copies, Path(root, "all"), model=model).seconds - startup_s)


def _measure_server(image: Path, url: str, connections: int, seconds: int) -> float:
    with tempfile.TemporaryDirectory() as root:
        (script := Path(root, "post.lua")).write_text(_WRK_SCRIPT.format(json.dumps(str(image), ensure_ascii=False)))
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=60", f"-s{script}", f"{url}/mask"]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    if re.search("Non-2xx|Socket errors", report):
        raise click.ClickException(report)
    return float(re.findall(r"Requests/sec:\s*(\S+)", report)[0])


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("image", type=EXISTING_PATH)
@click.argument("model", type=EXISTING_PATH)
@click.option("--connections", default=8, help="On a GPU, use twice the engine's batch size.")
@click.option("--seconds", default=5, help="Duration of each run.")
@click.option("--repeats", default=3, help="Interleaved runs per method. The median is reported.")
def main(image: Path, model: Path, connections: int, seconds: int, repeats: int) -> None:
    command = [sys.executable, "-m", "errnet_trt", "-q", "serve", "--model", str(model), "--port", "0"]
    serve_rates, predict_rates = [], []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = re.findall(r"http://\S+", server.stdout.readline())[0]
            for _ in range(repeats):
                serve_rates.append(_measure_server(image, url, connections, seconds))
                _measure_predict(image, model, connections)  # Meanwhile the server drains its queue.
                predict_rates.append(_measure_predict(image, model, round(serve_rates[-1] * seconds)))
        finally:
            server.terminate()
    rows = (
        (name, f"{median(fps):.1f}", f"{min(fps):.1f} to {max(fps):.1f}", f"{median(fps) / median(predict_rates):.0%}")
        for name, fps in (("predict", predict_rates), ("serve", serve_rates))
    )
    click.echo(format_table(["", "images per second", "range", "ratio"], rows))
    click.echo(f"{format_environment(describe_environment())}\nTarget: 90%.")


if __name__ == "__main__":
    main()
