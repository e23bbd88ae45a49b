"""Clips that run concurrently, through one `DynamicBatcher`."""

import threading
import time
from itertools import count, islice
from pathlib import Path

import pytest

from errnet_trt.backends.cuda_graph import CudaGraphRunner
from errnet_trt.inference.latency import DynamicBatcher
from errnet_trt.results import writer
from errnet_trt.system.parallel import ConcurrentChain, map_ordered
from errnet_trt.workflows.predict import predict
from tests.results.test_journal import call_after_outcome, raise_interrupt
from tests.support.models import run_cli
from tests.video.test_clips import write_clip


def write_clips(frame_counts):
    Path("card").mkdir()
    for index, frame_count in enumerate(frame_counts):
        write_clip(f"card/{index:02}.mp4", range(0, 40 * frame_count, 40))


def set_core_count(monkeypatch, core_count):
    monkeypatch.setattr(writer, "get_core_count", lambda: core_count)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_results_match_a_sequential_run(small_graph_path, monkeypatch, capsys):
    write_clips([7, 2, 5, 1])
    Path("card/01-broken.mp4").write_text("x")
    monkeypatch.setattr(writer, "_MAX_BUFFERED_OUTCOMES", 2)
    results = []
    for core_count in (1, 3):
        set_core_count(monkeypatch, core_count)
        result = predict("card", f"out{core_count}", objects="-", smooth=2, threshold=0.2)
        results.append((result.written, result.failed, capsys.readouterr().out, read_files(f"out{core_count}")))
    assert results[0] == results[1]
    assert (result.written, len(result.failed), results[1][2].count("\n")) == (4, 1, 15)


@pytest.mark.parametrize("output_directory", [None, "out"])
def test_interrupted_run_resumes_to_the_same_list(small_graph_path, monkeypatch, output_directory):
    write_clips([3, 4, 9, 9])
    set_core_count(monkeypatch, 1)
    predict("card", objects="expected.jsonl")
    set_core_count(monkeypatch, 3)
    monkeypatch.setattr(writer, "_MAX_BUFFERED_OUTCOMES", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        call_after_outcome(patch, 5, raise_interrupt)
        predict("card", output_directory, objects="actual.jsonl")
    assert not list(Path().glob("out/.*"))
    assert predict("card", output_directory, objects="actual.jsonl", resume=True).skipped == 1
    assert Path("actual.jsonl").read_text() == Path("expected.jsonl").read_text()


def test_short_clips_fill_batches_on_a_busy_fake_gpu(small_graph_path, fake_gpu, monkeypatch):
    run_cli("build --fp32 --batch 8")
    write_clips([3] * 8)
    set_core_count(monkeypatch, 8)
    run, submit_request = CudaGraphRunner._run, DynamicBatcher.submit_request
    batch_sizes, request_numbers, all_submitted = [], count(1), threading.Event()

    def submit_and_count(*arguments):
        future = submit_request(*arguments)
        if next(request_numbers) == 24:
            all_submitted.set()
        return future

    def run_after_all_requests(runner, batch, outputs):
        assert all_submitted.wait(30)
        batch_sizes.append(len(batch))
        return run(runner, batch, outputs)

    monkeypatch.setattr(DynamicBatcher, "submit_request", submit_and_count)
    monkeypatch.setattr(CudaGraphRunner, "_run", run_after_all_requests)
    assert predict("card", objects="o.jsonl").written == 8
    # Each of the two stream slots starts one batch early, and the last batch is the remainder.
    assert sum(batch_sizes) == 24 and max(batch_sizes) == 8 and sum(size < 8 for size in batch_sizes) <= 3


def test_chain_bounds_its_buffers_and_closes_its_generators():
    produced_counts, closed_indices = [0] * 3, []

    def generate_values(index):
        try:
            while True:
                produced_counts[index] += 1
                yield None if index == 2 else index
        finally:
            closed_indices.append(index)

    chain = ConcurrentChain(3, 4)
    values = chain.iterate_values(map(generate_values, count()))
    assert list(islice(values, 10)) == [0] * 10
    while produced_counts[:2] < [14, 4] or not produced_counts[2] or chain.get_active_count() > 1:
        time.sleep(0.01)
    assert produced_counts[:2] == [14, 4]
    values.close()
    assert sorted(closed_indices) == [0, 1, 2]


def test_chain_raises_an_error_after_the_values_before_it():
    values = ConcurrentChain(2, 4).iterate_values((1 // number for number in numbers) for numbers in ([1], [1, 0]))
    assert list(islice(values, 2)) == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(values)


def test_streams_divide_the_items_in_flight():
    items = count()
    assert next(map_ordered(lambda _: time.sleep(0.05), items, 16, lambda: 8)) is None
    assert next(items) <= 4
