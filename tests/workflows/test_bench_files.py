import json
import tempfile
from pathlib import Path

import pytest

from errnet_trt.graph.storage import save_graph
from errnet_trt.workflows.bench import bench
from errnet_trt.workflows.bench_files import find_bottleneck
from tests.support.media import write_image
from tests.support.models import make_small_graph, run_cli


@pytest.fixture
def photo_directory():
    for seed, name in enumerate(["a.jpg", "a.png", "nested/a.jpg"]):
        write_image(f"photos/{name}", seed)
    return Path("photos")


def test_report_has_throughput_shares_and_bottleneck(small_graph_path, photo_directory, no_gpu, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", "temporary")
    paths_before = set(Path().rglob("*"))
    stdout = run_cli("bench --files photos --batch 1,2 --seconds 0.01 --json b.json").stdout
    (timing,) = json.loads(Path("b.json").read_text())["files"]
    assert (timing["items"], timing["failed"], list(timing["shares"])) == (3, [], ["decoding", "network", "writing"])
    assert sum(timing["shares"].values()) == pytest.approx(1) and min(timing["shares"].values()) > 0
    assert timing["shares"][timing["bottleneck"]] == max(timing["shares"].values())
    assert f"{timing['items_per_second']:.1f}" in stdout and "errnet.onnx is limited by" in stdout
    assert set(Path().rglob("*")) - paths_before == {Path("b.json")}


def test_damaged_photo_is_reported_and_video_is_ignored(small_graph_path, photo_directory, no_gpu):
    for name in ("damaged.jpg", "clip.mp4"):
        (photo_directory / name).write_bytes(b"invalid")
    (timing,) = bench(files=photo_directory, seconds=0.01).files
    assert timing.items == 3 and len(timing.failed) == 1 and "damaged.jpg" in timing.failed[0]


def test_large_directory_is_sampled(small_graph_path, no_gpu, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for index in range(10):
        write_image(f"photos/{index}.jpg")
    assert bench(files="photos", seconds=1e-6).files[0].items == 4


def test_engine_is_timed_on_fake_gpu(small_graph_path, photo_directory, fake_gpu):
    run_cli("build --fp16 --batch 2")
    (timing,) = bench(["engines/errnet.fp16.engine"], files=photo_directory, seconds=0.01).files
    assert (timing.device, timing.items) == ("cuda:0", 3)


def test_model_without_mask_output_is_skipped(photo_directory, no_gpu):
    graph = make_small_graph().extract_subgraph(["P_e"]).replace_info(outputs=("P_e",))
    save_graph(graph, Path("export/edge.onnx"))
    result = bench(files=photo_directory, seconds=0.01)
    assert not result.files and "P_3" in result.skipped[0].reason


@pytest.mark.parametrize(
    ("file_name", "argument", "message"),
    [
        ("a.jpg", "missing", "no directory at missing"),
        ("a.jpg", "photos/a.jpg", "must be a directory"),
        (None, "photos", "no photos"),
        ("a.mp4", "photos", "only videos"),
        ("a.jpg", "photos", "can be decoded"),
    ],
)
def test_invalid_directory_is_refused(small_graph_path, no_gpu, file_name, argument, message):
    Path("photos").mkdir()
    if file_name:
        Path("photos", file_name).write_bytes(b"invalid")
    assert message in run_cli(f"bench --files {argument} --seconds 0.01", 1).output


@pytest.mark.parametrize(
    ("network_ms", "has_gpu", "expected"),
    [(4, False, "network"), (4, True, "decoding"), (6, True, "network"), (1, False, "decoding")],
)
def test_gpu_is_bottleneck_only_if_slower_than_both_cpu_stages(network_ms, has_gpu, expected):
    assert find_bottleneck({"decoding": 3, "network": network_ms, "writing": 2}, has_gpu) == expected
