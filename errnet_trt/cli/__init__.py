"""The command line. A command parses options, imports its workflow lazily, calls it and prints the result."""

import logging
import sys
import warnings
from typing import Any

import click

from .. import __version__
from ..errors import Refusal
from ..system.signals import get_stop_signals, handle_signals
from . import bench, build, deploy, doctor, evaluate, export, package, parity, predict, prune, serve, train


def _reject_repeated_options(command: click.Command, context: click.Context, args: list[str]) -> None:
    """Click would silently keep only the last value of a repeated option."""
    _, _, parsed = command.make_parser(click.Context(command, context, resilient_parsing=True)).parse_args(list(args))
    for option in parsed:
        if isinstance(option, click.Option) and not (option.multiple or option.is_flag) and parsed.count(option) > 1:
            raise click.UsageError(f"{option.opts[0]} is repeated, but takes one value.", context)


class _CommandGroup(click.Group):
    def resolve_command(self, context: click.Context, args: list[str]) -> tuple[Any, Any, list[str]]:
        name, command, command_args = super().resolve_command(context, args)
        if command:
            _reject_repeated_options(command, context, command_args)
        return name, command, command_args

    def invoke(self, context: click.Context) -> Any:
        log, handler = logging.getLogger("errnet_trt"), logging.StreamHandler()
        log.addHandler(handler)
        log.propagate = False
        log.setLevel(logging.WARNING if context.params["quiet"] else logging.INFO)
        warnings.filterwarnings("ignore", module="PIL")  # We enforce our own pixel limit and report bad files.
        try:
            # Exiting by exception writes the lists and removes temporary files.
            with handle_signals(get_stop_signals(), lambda signal_number: sys.exit(128 + signal_number)):
                return super().invoke(context)
        except Refusal as refusal:
            raise click.ClickException(str(refusal)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(f"{error.filename or 'System'}: {error.strerror or error}.") from None
        finally:
            log.removeHandler(handler)
            log.propagate = True
            log.setLevel(logging.NOTSET)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.option("-q", "--quiet", is_flag=True, help="Hide progress output.")
@click.version_option(__version__, prog_name="errnet-trt")
def main(quiet: bool) -> None:
    """Find camouflaged objects fast: ERRNet from a PyTorch checkpoint to verified TensorRT engines.

    deploy runs every stage. Step by step: export, build --fp16, parity, bench, predict.
    """


main.add_command(bench.bench)
main.add_command(build.build)
main.add_command(deploy.deploy)
main.add_command(doctor.doctor)
main.add_command(evaluate.evaluate)
main.add_command(export.export)
main.add_command(package.package)
main.add_command(parity.parity)
main.add_command(predict.predict)
main.add_command(prune.prune)
main.add_command(serve.serve)
main.add_command(train.train)
