import json
from dataclasses import replace
from pathlib import Path

import pytest

from errnet_trt.graph.storage import save_graph
from errnet_trt.measure.timing import Latency, time_interleaved_calls
from errnet_trt.workflows import bench
from tests.support.models import make_small_graph, run_cli


def test_latency_percentiles():
    assert Latency.from_milliseconds(range(101)) == Latency(50, 90, 99)


def test_calls_are_interleaved_after_warm_up():
    order = []
    times = time_interleaved_calls({name: lambda name=name: order.append(name) for name in "ab"}, 1e-9)
    assert "".join(order) == "aabb" + "ab" * 5 and len(times["a"]) == 5


def test_cpu_benchmark_reports_no_gpu_and_timings(small_graph_path, no_gpu):
    stdout = run_cli("bench --batch 1,2 --seconds 0.02 --json b.json").stdout
    assert stdout.startswith("No GPU")
    first, second = json.loads(Path("b.json").read_text())["results"]
    assert (first["device"], first["precision"], first["batch"], second["batch"]) == ("cpu", "fp32", 1, 2)
    assert second["fps"] == pytest.approx(2000 / second["latency_ms"]["p50"])
    assert 0 < first["compute_ms"]["p50"] <= first["compute_ms"]["p99"] and first["load_s"] > 0


def test_batch_above_engine_maximum_is_skipped(small_graph_path, fake_gpu):
    run_cli("build --fp16 --batch 2")
    result = bench.bench(["engines/errnet.fp16.engine"], batches=[2, 4], seconds=0.02)
    assert [timing.batch for timing in result.results] == [2] and "Batch 4" in result.skipped[0].reason
    assert result.results[0].gpu_memory_mb > 0


def test_outdated_models_are_skipped(small_graph_path, no_gpu):
    run_cli("build --fp16")
    save_graph(make_small_graph(seed=1), small_graph_path)
    stdout = run_cli("bench --seconds 0.01").stdout
    assert stdout.count("older than its graph: export/errnet.onnx") == 2


@pytest.mark.parametrize(("fps", "note_count"), [(50, 1), (200, 0)])
def test_note_is_added_when_int8_is_slower_than_fp16(small_graph_path, fps, note_count):
    (base,) = bench.bench(seconds=0.01, device="cpu").results
    fp16 = replace(base, model="e.fp16.engine", precision="fp16", compute_fps=100)
    int8 = replace(base, model="e.int8.engine", precision="int8", compute_fps=fps)
    assert len(list(bench._note_slow_int8([fp16, int8]))) == note_count


def test_json_output_never_overwrites_model(small_graph_path):
    original_bytes = small_graph_path.read_bytes()
    run_cli(f"bench --json {small_graph_path}", 1)
    assert small_graph_path.read_bytes() == original_bytes
