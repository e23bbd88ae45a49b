"""The inputs, outputs and defaults that all models and runtimes have in common."""

from pathlib import Path

from .errors import Refusal

INPUT_SIZE = 352
INPUT = "image"
MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
OUTPUT_DESCRIPTIONS = {
    "P_e": "probability of an object's edge",
    "P_g": "probability of an object: the global prior, from an 11x11 map",
    "P_5": "probability of an object, re-calibrated at 11x11",
    "P_4": "probability of an object, re-calibrated at 22x22",
    "P_3": "probability of an object, re-calibrated at 44x44: the mask",
}
OUTPUTS = tuple(OUTPUT_DESCRIPTIONS)
MASK = "P_3"
ARCHITECTURES = ("released", "paper")
ENCODERS = ("resnet50", "res2net50")
DEFAULT_ARCH, DEFAULT_ENCODER = ARCHITECTURES[0], ENCODERS[0]
INPUT_KINDS = ("float", "uint8", "photo")
PRECISIONS = ("fp32", "fp16", "int8")
CALIBRATION_METHODS = ("mse", "percentile", "entropy", "max")
SAVE_KINDS = ("mask", "binary", "overlay", "cutout", "edge", "panel")
OVERLAY_FORMATS = ("png", "jpeg")
_VIDEO_SUFFIXES = ".mp4 .m4v .mov .3gp .3g2 .avi .mkv .webm .flv .mpg .mpeg .vob .ts .mts .m2ts .wmv .asf .ogv .mxf"
VIDEO_SUFFIXES = frozenset(_VIDEO_SUFFIXES.split())
MIN_AREA = 16
"""In pixels. A smaller connected component is discarded as noise."""
MIN_TILE, SUGGESTED_TILE = 128, 900
CHECKPOINT_SUFFIXES = (".pth", ".pt", ".safetensors")
GRAPH_SUFFIX = ".onnx"
ENGINE_SUFFIXES = {"tensorrt": ".engine", "fused": ".fused"}
"""By backend."""
OPENVINO = "openvino"
CPU_DEVICES = ("cpu", OPENVINO)
"""`OPENVINO` runs graphs on the CPU with OpenVINO instead of ONNX Runtime."""
RANDOM_WEIGHTS = "stand-in"
UNTRAINED_NOTE = "untrained random weights: valid only for parity checks and timing"

EXPORT_DIR = Path("export")
ENGINE_DIR = Path("engines")
DEFAULT_GRAPH = EXPORT_DIR / "errnet.onnx"
DEFAULT_BATCH = 8
MAX_BATCH = 256
RECONNECT_SECONDS = 60
CALIBRATION_IMAGES = 128
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 8000
MAX_UPLOAD_MB, MAX_QUEUE = 50, 128


def check_format(path: Path, version: object, max_version: int) -> None:
    """Raise unless `version` is from 1 to `max_version`, so that a newer file is rejected rather than misread."""
    if str(version) not in map(str, range(1, max_version + 1)):
        raise Refusal(f"{path} has format version {version}; expected 1 to {max_version}. Upgrade errnet-trt.")
