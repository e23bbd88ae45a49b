"""Creates ONNX Runtime sessions with the same options for measurement and inference."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort

from ...errors import Refusal, summarize_error
from ...system.cpu import get_core_count


def create_session_options(threads: int | None = None, integer_kernels: bool = False) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads or get_core_count()
    # Spin-waiting between runs would take CPU time from the threads that decode and encode images.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not integer_kernels:  # Run Q/DQ pairs unfused. Only the CPU form is designed for fusion.
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return options


def create_onnx_session(
    model: Path | bytes,
    options: ort.SessionOptions | None = None,
    providers: Sequence[Any] = ("CPUExecutionProvider",),
    name: str = "the graph",
) -> ort.InferenceSession:
    try:
        return ort.InferenceSession(model, options or create_session_options(), providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower base class.
        raise Refusal(f"ONNX Runtime cannot load {name}: {summarize_error(error)}") from None
