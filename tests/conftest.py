import os
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest

os.environ["TRITON_INTERPRET"] = "1"  # For this process only: subprocesses compile kernels.
if "PYTEST_XDIST_WORKER" in os.environ:  # Each process has about one core.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from errnet_trt.artifacts.accuracy import LIMITS, Limits, Tolerance, create_int8_budget
from errnet_trt.graph.storage import save_graph
from errnet_trt.system import cuda
from errnet_trt.workflows.export import export, export_unoptimized_graph, rewrite_graph
from tests.support import fake_gpu as fakes
from tests.support import interpreter
from tests.support.models import ROOT, link_project, make_small_graph, write_dataset
from tests.support.narrow import patch_network_factory, write_narrow_checkpoint


def pytest_configure():
    """A background shell or nohup ignores these signals, and the subprocesses that tests signal would inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not cuda.list_gpus()[0]:
            item.add_marker(pytest.mark.skip(reason=f"needs an NVIDIA GPU: {cuda.list_gpus()[1]}"))


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["ERRNET_TRT_CACHE"] = os.environ.get("ERRNET_TRT_TEST_CACHE") or str(tmp_path_factory.mktemp("cache"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def shared_directory():
    directory = Path(os.environ.get("ERRNET_TRT_SHARED", ROOT.parent / "shared"))
    if not (directory / "weights/errnet-test.safetensors").exists():
        abort = pytest.fail if os.environ.get("ERRNET_TRT_NEED_SHARED") else pytest.skip
        abort(f"needs the trained weights and images in {directory}")
    return directory


@pytest.fixture(scope="session")
def trained_weights(shared_directory):
    return shared_directory / "weights/errnet-test.safetensors"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Use the narrow network for random weights and training from scratch, except in tests marked `full`."""
    with nullcontext() if item.get_closest_marker("full") else patch_network_factory():
        return (yield)


@pytest.fixture(scope="session")
def narrow_weights(tmp_path_factory):
    """A checkpoint of the narrow network, which is marked as trained."""
    return write_narrow_checkpoint(tmp_path_factory.mktemp("narrow") / "narrow.safetensors")


@pytest.fixture(scope="session")
def unoptimized_graph():
    """The narrow network's unoptimized graph, with weights that are random in every kernel tap."""
    with patch_network_factory():
        return export_unoptimized_graph()


@pytest.fixture(scope="session")
def full_width_graph():
    """The full-width network's unoptimized graph, for tests marked `full`."""
    return export_unoptimized_graph()


@pytest.fixture
def relaxed_tolerances(monkeypatch):
    """With few channels to average over, the narrow network has about twice the full-width one's rounding error."""
    monkeypatch.setitem(LIMITS, "fp16", Limits(*[Tolerance(0.5, 0.004, 0.005)] * 2))
    monkeypatch.setitem(LIMITS, "int8", create_int8_budget(0.04, 0.04))


@pytest.fixture(scope="session")
def random_graph_path(unoptimized_graph, tmp_path_factory):
    path = tmp_path_factory.mktemp("random") / "errnet.onnx"
    save_graph(rewrite_graph(unoptimized_graph), path)
    return path


@pytest.fixture(scope="session")
def narrow_graph_path(narrow_weights, tmp_path_factory):
    return export(narrow_weights, out=tmp_path_factory.mktemp("narrow") / "errnet.onnx").path


@pytest.fixture(scope="session")
def trained_graph_path(trained_weights, tmp_path_factory):
    """The full-width network with the test weights, for tests marked `full`."""
    return export(trained_weights, out=tmp_path_factory.mktemp("trained") / "errnet.onnx").path


@pytest.fixture
def random_weights_project(random_graph_path):
    """The path of a graph with random weights, in a working directory laid out as by `errnet-trt export`."""
    return link_project(random_graph_path)


@pytest.fixture
def small_graph_path():
    """The path of a small exported graph that has the model's input and outputs, and is marked as trained."""
    save_graph(make_small_graph(), Path("export/errnet.onnx"))
    return Path("export/errnet.onnx")


@pytest.fixture(scope="session")
def synthetic_dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("scenes"), 24)


@pytest.fixture
def fake_gpu(monkeypatch):
    """A fake CUDA driver backed by host memory. It tests our logic, and is never a GPU run."""
    return fakes.install_fake_driver(monkeypatch)


@pytest.fixture
def interpreted_gpu(fake_gpu, monkeypatch):
    """The fake GPU, with the fused backend's kernels run by Triton's interpreter."""
    interpreter.install_interpreter(monkeypatch)
    return fake_gpu


@pytest.fixture
def no_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "list_gpus", lambda: ((), "no NVIDIA driver is installed"))
