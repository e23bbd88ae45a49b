"""Loading and saving of graph files."""

import hashlib
import json
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from .. import __version__
from ..artifacts.graph import CHECKSUM_KEY, FORMAT, FORMAT_KEY, GraphFile
from ..artifacts.provenance import strip_weights_directory
from ..errors import Refusal
from ..system.files import write_bytes
from .dynamic_resize import add_dynamic_resize, remove_dynamic_resize
from .ir import Graph, from_proto, to_proto
from .portable import from_portable, to_portable


def load_graph(path: Path) -> Graph:
    GraphFile(path).verify_checksum()
    try:
        return remove_dynamic_resize(from_portable(from_proto(onnx.load(path, "protobuf", load_external_data=False))))
    except DecodeError:
        raise Refusal(f"{path} is damaged: not valid ONNX. Copy it again, or run: errnet-trt export") from None


def save_graph(graph: Graph, path: Path) -> GraphFile:
    """Write `graph` to `path` as one self-contained file that passes ONNX's full check. The bytes are deterministic."""
    model = to_proto(add_dynamic_resize(to_portable(graph)).replace_metadata(info=strip_weights_directory(graph.info)))
    model.producer_version = __version__
    model.metadata_props.add(key=FORMAT_KEY, value=str(FORMAT))
    data = model.SerializeToString(deterministic=True)
    onnx.checker.check_model(data, full_check=True)
    trailer = onnx.ModelProto()  # Protobuf parses concatenated messages as one merged message.
    trailer.metadata_props.add(key=CHECKSUM_KEY, value=json.dumps(hashlib.sha256(data).hexdigest()))
    write_bytes(path, data + trailer.SerializeToString())
    return GraphFile(path)
