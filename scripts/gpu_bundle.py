"""Packs what an offline GPU host lacks into parts of limited size, and unpacks them there.

`unpack` runs on that host, so this module uses only the standard library.
"""

import argparse
import hashlib
import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

REQUIREMENTS_DIRECTORY = Path(__file__).resolve().parents[1] / "requirements"
PACKAGE_SETS = ("packages", "tensorrt")
_PART_NAME = re.compile(r"(?P<archive>\w+-(?P<digest>[0-9a-f]{16}))\.(?P<index>\d+)-of-(?P<count>\d+)")
_XZ_FILTERS = ({"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 192 << 20})
"""TensorRT repeats machine code at long distances. This dictionary fits it into one part of 60 MiB."""


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _write_parts(archive_path: Path, output_directory: Path, part_bytes: int) -> None:
    """Split `archive_path` into NAME-DIGEST.INDEX-of-COUNT files, which replace any earlier parts of NAME."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in output_directory.glob(f"{archive_path.name}-*"):
        if _PART_NAME.fullmatch(path.name):
            path.unlink()
    part_count, digest = -(-archive_path.stat().st_size // part_bytes), _hash_file(archive_path)
    with archive_path.open("rb") as file:
        for index in range(1, part_count + 1):
            part_path = output_directory / f"{archive_path.name}-{digest}.{index}-of-{part_count}"
            part_path.write_bytes(file.read(part_bytes))
            print(part_path)


def pack_packages(name: str, output_directory: Path, part_bytes: int) -> None:
    """Pack requirements/bundle-`name`.txt, installed for Python 3.12 on x86-64 Linux, as site/."""
    with tempfile.TemporaryDirectory() as scratch:
        site_directory, archive_path = Path(scratch, "site"), Path(scratch, name)
        command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--link-mode=copy"]
        command += ["--python", sys.executable, "--python-version=3.12", "--python-platform=x86_64-manylinux_2_35"]
        requirements_path = REQUIREMENTS_DIRECTORY / f"bundle-{name}.txt"
        subprocess.run([*command, f"--target={site_directory}", f"--requirement={requirements_path}"], check=True)
        with lzma.open(archive_path, "wb", filters=_XZ_FILTERS) as file, tarfile.open(fileobj=file, mode="w|") as tar:
            tar.add(site_directory, "site")
        _write_parts(archive_path, output_directory, part_bytes)


def pack_data(paths: Sequence[Path], output_directory: Path, part_bytes: int) -> None:
    """Pack files and directories as data/NAME, uncompressed: weights and photos do not shrink."""
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(archive_path := Path(scratch, "data"), "w", dereference=True) as tar:
            for path in paths:
                tar.add(path, f"data/{path.resolve().name}")
        _write_parts(archive_path, output_directory, part_bytes)


def unpack_parts(input_directory: Path, output_directory: Path) -> None:
    """Keep the parts in `input_directory`, and extract each archive whose last part has now arrived."""
    staging_directory = output_directory / "parts"
    shutil.copytree(input_directory, staging_directory, dirs_exist_ok=True)
    archives = defaultdict(list)
    for path in staging_directory.iterdir():
        if match := _PART_NAME.fullmatch(path.name):
            archives[match["archive"], match["digest"], int(match["count"])].append((int(match["index"]), path))
    for (name, expected_digest, part_count), parts in sorted(archives.items()):
        if (marker_path := staging_directory / f"{name}.extracted").exists():
            continue
        if len(parts) < part_count:
            print(f"{name}: {len(parts)} of {part_count} parts have arrived")
            continue
        with tempfile.NamedTemporaryFile() as file:
            file.writelines(path.read_bytes() for _, path in sorted(parts))
            file.flush()
            if (digest := _hash_file(Path(file.name))) != expected_digest:
                sys.exit(f"{name} has the checksum {digest}, expected {expected_digest}. Send its parts again.")
            with tarfile.open(file.name, "r|*") as tar:
                tar.extractall(output_directory, filter="data")
        marker_path.touch()
        print(f"{name}: extracted into {output_directory}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    pack = commands.add_parser("pack", help="Write the parts.")
    pack.add_argument("output_directory", type=Path)
    pack.add_argument("--sets", nargs="*", choices=PACKAGE_SETS, default=PACKAGE_SETS, help="The packages to include.")
    pack.add_argument("--data", nargs="+", type=Path, default=[], help="Weights, photos or other files to include.")
    pack.add_argument("--part-mib", type=int, default=60, help="The largest part, in MiB.")
    unpack = commands.add_parser("unpack", help="Run once after each transfer. Then add its site/ to PYTHONPATH.")
    unpack.add_argument("input_directory", type=Path)
    unpack.add_argument("output_directory", type=Path)
    options = parser.parse_args(arguments)
    if options.command == "unpack":
        unpack_parts(options.input_directory, options.output_directory)
        return
    if missing_paths := [path for path in options.data if not path.exists()]:
        parser.error(f"--data names {missing_paths[0]}, which does not exist")
    if options.part_mib < 1:
        parser.error(f"--part-mib must be at least 1, got {options.part_mib}")
    for name in options.sets:
        pack_packages(name, options.output_directory, options.part_mib << 20)
    if options.data:
        pack_data(options.data, options.output_directory, options.part_mib << 20)


if __name__ == "__main__":
    main()
