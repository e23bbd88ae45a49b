"""PyTorch's outputs in a file, so that parity can be checked on a machine without PyTorch."""

import io
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from ..artifacts.info import ModelInfo
from ..contract import INPUT, INPUT_SIZE, OUTPUTS, check_format
from ..errors import Refusal
from .reference import Reference

FORMAT = 1
MAX_REFERENCE_IMAGE_COUNT = 1024
_UINT16_MAX = 65535
"""Quantizing to uint16 changes a probability by at most 8e-6, under half of the FP32 limit on `mean_abs`."""


@dataclass(frozen=True)
class ReferenceOrigin:
    info: ModelInfo
    runtime: str
    images: str


def _delta_encode(maps: np.ndarray) -> np.ndarray:
    """Return second differences along rows. `maps` are bilinearly upsampled, so these are small and compress well."""
    quantized = np.rint(maps * _UINT16_MAX).astype(np.uint16)
    return np.diff(quantized, 2, prepend=np.zeros((*quantized.shape[:-1], 2), np.uint16))


def _delta_decode(differences: np.ndarray) -> np.ndarray:
    return differences.cumsum(-1, np.uint16).cumsum(-1, np.uint16) / np.float32(_UINT16_MAX)


def encode_reference(reference: Reference, origin: ReferenceOrigin) -> bytes:
    arrays = {name: _delta_encode(reference.outputs[name]) for name in OUTPUTS}
    arrays |= {INPUT: reference.pixels, "names": np.array([str(sample) for sample in reference.samples])}
    arrays |= {"format": np.array(FORMAT), "origin": np.array(msgspec.json.encode(origin).decode())}
    np.savez_compressed(buffer := io.BytesIO(), **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def read_reference(path: Path) -> tuple[Reference, ReferenceOrigin]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if (
                sum(member.file_size for member in zipfile.ZipFile(file).infolist())
                > MAX_REFERENCE_IMAGE_COUNT * INPUT_SIZE * INPUT_SIZE * 14
            ):
                raise Refusal(
                    f"{path} exceeds the size limit of a reference: at most {MAX_REFERENCE_IMAGE_COUNT} images."
                )
            check_format(path, arrays["format"], FORMAT)
            names, origin = arrays["names"].tolist(), msgspec.json.decode(str(arrays["origin"]), type=ReferenceOrigin)
            pixels = arrays[INPUT].reshape(len(names), INPUT_SIZE, INPUT_SIZE, 3)
            outputs = {
                name: _delta_decode(arrays[name]).reshape(len(names), 1, INPUT_SIZE, INPUT_SIZE) for name in OUTPUTS
            }
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, msgspec.DecodeError):
        raise Refusal(f"{path} is damaged, or is not from parity --save-reference. Copy or save it again.") from None
    return Reference(names, pixels, outputs), origin
