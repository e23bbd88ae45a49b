"""`errnet-trt serve`."""

from typing import Any

import click

from ..contract import DEFAULT_HOST, DEFAULT_PORT, MAX_QUEUE, MAX_UPLOAD_MB
from . import options


@click.command()
@options.model
@click.option("--host", default=DEFAULT_HOST, help="The address to listen on. Any but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, help="0 selects a free port.")
@click.option("--token", envvar="ERRNET_TRT_TOKEN", show_envvar=True, help="A secret that requests must send.")
@click.option("--max-mb", type=click.IntRange(1), default=MAX_UPLOAD_MB, help="Request body limit (HTTP 413).")
@click.option("--queue", type=click.IntRange(1), default=MAX_QUEUE, help="Concurrent image limit (HTTP 503).")
@options.device
def serve(**kwargs: Any) -> None:
    """Serve masks over HTTP, with a page for uploading an image."""
    from ..workflows.serve import serve

    with serve(**kwargs) as server:
        click.echo(f"Serving {server.ran_on} at {server.url} until Ctrl-C.")
        server.run()
