"""The artifacts in export/ and engines/, and `deploy`'s record of the selected model."""

import json
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..contract import ENGINE_DIR, ENGINE_SUFFIXES, EXPORT_DIR, GRAPH_SUFFIX, check_format
from ..errors import Refusal
from ..system.files import encode_json
from ..system.overwrite import OutputPath, require_signature
from .base import Artifact
from .engine import EngineFile
from .graph import GraphFile

FORMAT = 1
SELECTION_PATH = EXPORT_DIR / "choice.json"
_CLASS_BY_SUFFIX: dict[str, type[GraphFile | EngineFile]] = {
    GRAPH_SUFFIX: GraphFile,
    **dict.fromkeys(ENGINE_SUFFIXES.values(), EngineFile),
}


def read_artifact(path: Path) -> Artifact:
    if path.suffix.lower() not in _CLASS_BY_SUFFIX or not path.is_file():
        raise Refusal(f"{path} is not a graph or an engine. Run errnet-trt export, then errnet-trt build.")
    return _CLASS_BY_SUFFIX[path.suffix.lower()](path)


def list_project_models() -> list[Path]:
    """Return the graphs, then the engines, each sorted by name."""
    listings = (sorted(directory.glob("[!.]*"), key=lambda path: path.stem) for directory in (EXPORT_DIR, ENGINE_DIR))
    return [path for paths in listings for path in paths if path.suffix.lower() in _CLASS_BY_SUFFIX]


def create_selection_output() -> OutputPath:
    return OutputPath(SELECTION_PATH, None, None, require_signature(b'"format"', 16))


@dataclass(frozen=True)
class ModelSelection:
    """Models are identified by digest, so a rebuilt model is neither selected nor rejected."""

    model: str | None
    digest: str | None
    on_gpu: bool
    rejected: dict[str, str]
    """The names of the models that failed parity or whose scores regressed, by digest."""

    def write(self) -> None:
        create_selection_output().write_bytes(encode_json({"format": FORMAT, **msgspec.to_builtins(self)}))

    @classmethod
    def read(cls) -> "ModelSelection":
        try:
            fields = json.loads(SELECTION_PATH.read_bytes())
            check_format(SELECTION_PATH, fields["format"], FORMAT)
            return msgspec.convert(fields, cls)
        except FileNotFoundError:
            return cls(None, None, False, {})
        except (ValueError, KeyError, TypeError, msgspec.ValidationError):
            raise Refusal(
                f"{SELECTION_PATH} is damaged. Delete it and run errnet-trt deploy again, or name a model."
            ) from None
