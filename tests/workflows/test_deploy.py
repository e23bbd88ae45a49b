import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

from errnet_trt import Detector, Refusal
from errnet_trt.artifacts.project import ModelSelection
from errnet_trt.measure import environment
from errnet_trt.runners import open_checkpoint
from errnet_trt.system import cuda
from errnet_trt.workflows import deploy as workflow
from errnet_trt.workflows import export, parity
from errnet_trt.workflows.deploy import deploy
from errnet_trt.workflows.report import write_report
from tests.support.models import can_build_int8, link_project, run_cli, write_dataset

HTML_FILENAME = '<img src=x onerror="alert(1)"> & $co{}'


class ReportParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.text, self.images = "", []
        self.feed(Path(path).read_text())

    def handle_data(self, data):
        self.text += data

    def handle_starttag(self, tag, attrs):
        assert tag not in ("script", "link", "iframe")
        if tag == "img":
            self.images.append(dict(attrs))


def test_random_weights_report_has_no_masks_and_rerun_reuses_builds(no_gpu, relaxed_tolerances, monkeypatch):
    monkeypatch.setattr(parity, "SYNTHETIC_IMAGE_COUNT", 3)
    stdout = run_cli("deploy --seconds 0.01").stdout
    assert "fp16 on the fused backend" in stdout and "untrained" in stdout
    page = ReportParser("report.html")
    assert "holds for 3 graphs on the CPU, with random weights. No engine has run." in page.text
    assert 'class="headline partial"' in Path("report.html").read_text()
    assert {image["alt"].split(",")[0] for image in page.images[1:]} == {"input", "difference"}
    assert "S-measure" not in page.text
    mtimes = {path: path.stat().st_mtime_ns for path in (*Path("export").iterdir(), *Path("engines").iterdir())}
    assert {path.name for path in mtimes} >= {"errnet.fp16.engine", "errnet.int8.onnx"}
    assert Path("engines/errnet.int8.engine").exists() == can_build_int8()
    run_cli("deploy --seconds 0.01")
    assert mtimes == {path: path.stat().st_mtime_ns for path in mtimes}


def test_trained_weights_are_scored_and_filenames_are_escaped(narrow_graph_path, narrow_weights, no_gpu, tmp_path):
    link_project(narrow_graph_path)
    data = write_dataset(tmp_path / "alex/set", 2, name=HTML_FILENAME)
    shutil.copy(next(data.glob("Imgs/*")), data / "Imgs/unpaired.jpg")
    result = deploy(narrow_weights, data=data, seconds=0.01)
    assert repr(Detector()).startswith(f"Detector: {result.best.model}")
    write_report(result, Path("r.html"))
    page = ReportParser("r.html")
    assert "set/Imgs/unpaired.jpg" in page.text and "alex" not in page.text and str(tmp_path.parent) not in page.text
    assert HTML_FILENAME.format(0) in page.text and all(image["src"].startswith("data:") for image in page.images)
    assert "PyTorch's P_3" in {image["alt"] for image in page.images} and result.info.weights_sha256 in page.text
    assert result.passed and set(result.scores) == {"export/errnet.onnx", "export/errnet.fp16.onnx"}
    assert any(entry.model == "int8" and "--calib" in entry.reason for entry in result.skipped)

    fp32, fp16 = result.bench.results
    faster = replace(result, bench=replace(result.bench, results=(fp32, replace(fp16, fps=9 * fp32.fps))))
    assert faster.best.model == fp16.model
    assert (
        replace(faster, scores=result.scores | {fp16.model: replace(result.scores[fp16.model], s_measure=0)}).best
        == fp32
    )
    first, second = result.parity.results
    failing = replace(faster, parity=replace(result.parity, results=(first, replace(second, passed=False))))
    assert failing.best == fp32 and not failing.passed and failing.headline == f"Failed: {second.model}."
    workflow._save_model_selection(failing)
    assert (ModelSelection.read().model, list(ModelSelection.read().rejected.values())) == (fp32.model, [second.model])
    write_report(replace(result, info=replace(result.info, teacher="a" * 64)), Path("r.html"))
    assert "This model is pruned" in ReportParser("r.html").text and "pruned" not in page.text


def test_headline_includes_gpu_name(narrow_graph_path, narrow_weights, fake_gpu, monkeypatch):
    monkeypatch.setattr(parity, "SYNTHETIC_IMAGE_COUNT", 2)
    monkeypatch.setattr(workflow, "ENGINE_SUFFIXES", ["tensorrt"])
    monkeypatch.setattr(environment, "list_gpus", cuda.list_gpus)
    monkeypatch.setattr(workflow, "open_checkpoint", lambda weights, *_: open_checkpoint(weights, "cpu"))
    link_project(narrow_graph_path)
    headline = deploy(narrow_weights, batch=2, seconds=0.01).headline
    assert headline.startswith("Parity with PyTorch holds for 2 graphs")
    assert headline.endswith("1 engine on Fake GPU (cuda:0).")


def test_changed_weights_or_code_trigger_export(narrow_graph_path, narrow_weights, monkeypatch):
    def fail_export(*args):
        raise Refusal("exporting")

    link_project(narrow_graph_path)
    monkeypatch.setattr(export, "export_unoptimized_graph", fail_export)
    assert export.export(narrow_weights, reuse=True).info.trained
    shutil.copy(__file__, "w.pth")
    for options in ("--weights w.pth", f"--weights {narrow_weights} --arch paper", "--overwrite"):
        assert "exporting" in run_cli(f"deploy {options}", 1).stderr
    monkeypatch.setattr(export, "hash_source_code", lambda *_: "another pass")
    assert "exporting" in run_cli(f"deploy --weights {narrow_weights}", 1).stderr
