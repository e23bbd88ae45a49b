"""Read checkpoints from before PyTorch 1.6, such as the authors'. PyTorch 2.16 loads them only by executing their code.

Such a file has five pickles (a magic number, a version, the byte order, the content and the storage keys), followed by
the storages, each prefixed with its length.
"""

import pickle
from collections import OrderedDict
from collections.abc import Collection, Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

MAGIC = b"\x8a\x0a" + (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
"""The magic number as pickle serializes it, directly after the protocol header."""
_STORAGE_DTYPES = {
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "DoubleStorage": "float64",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}


class _TensorDescriptor(NamedTuple):
    key: str
    offset: int
    size: tuple[int, ...]
    stride: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """Construct only dicts and tensor descriptors. Instances of `ignored_classes` become empty objects."""

    def __init__(self, file: BinaryIO, ignored_classes: Collection[str], dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="latin1")
        self._ignored_classes, self._dtypes = ignored_classes, dtypes

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", "torch.cuda") and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if (qualified_name := f"{module}.{name}") in self._ignored_classes:
            return type(name, (), {"__init__": lambda *_: None, "__setstate__": lambda *_: None})
        factories = {
            "collections.OrderedDict": OrderedDict,
            "torch._utils._rebuild_tensor": lambda *args: _TensorDescriptor(*args[:4]),
            "torch._utils._rebuild_tensor_v2": lambda *args: _TensorDescriptor(*args[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "_codecs.encode": lambda *_: b"",
        }
        if qualified_name not in factories:
            raise pickle.UnpicklingError(qualified_name)
        return factories[qualified_name]

    def persistent_load(self, persistent_id: Any) -> str:
        type_name, dtype, key, _device, _length, view = persistent_id
        if type_name != "storage" or dtype not in _STORAGE_DTYPES.values() or view:
            raise pickle.UnpicklingError(type_name)
        self._dtypes[key] = getattr(torch, dtype)
        return key


def read_legacy_checkpoint(file: BinaryIO, file_size: int, ignored_classes: Collection[str]) -> Any:
    """Return the deserialized content of `file`, with its tensors on the CPU."""
    dtypes: dict[str, torch.dtype] = {}
    *_, content, keys = (_Unpickler(file, ignored_classes, dtypes).load() for _ in range(5))
    storages = {}
    for key in keys:
        byte_count = int.from_bytes(file.read(8), "little") * dtypes[key].itemsize
        if file.tell() + byte_count > file_size:
            raise EOFError(f"a tensor ends at byte {file.tell() + byte_count}, but the file size is {file_size}")
        data = bytearray(file.read(byte_count))
        storages[key] = torch.frombuffer(data, dtype=dtypes[key]) if byte_count else torch.zeros(0)

    def materialize_tensors(value: Any) -> Any:
        if isinstance(value, _TensorDescriptor):
            return storages[value.key].as_strided(value.size, value.stride, value.offset)
        if isinstance(value, Mapping):
            return {name: materialize_tensors(item) for name, item in value.items()}
        return value

    return materialize_tensors(content)
