"""The manual's commands, links, source paths and Python examples."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import click
import pytest
from PIL import Image

from errnet_trt.cli import main
from errnet_trt.workflows.build import build
from tests.support.fake_gpu import GpuArray
from tests.support.models import ROOT, make_synthetic_pixels, run_cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
FROZEN_EXAMPLES = ROOT / "tests/data/python-examples-0.2.0.md"


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def read_prose(page):
    """Return the text of `page` without its code blocks, whose comments look like headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def read_command_arguments(page, program):
    """Return the arguments of each call to `program` in the `sh` blocks of `page`."""
    commands = (
        shlex.split(line, comments=True)
        for block in read_code_blocks(page, "sh")
        for line in block.replace("\\\n", "").splitlines()
    )
    return [command[1:] for command in commands if command[:1] == [program]]


def read_anchors(page):
    """Return the anchor that GitHub generates for each heading of `page`."""
    headings = re.findall(r"^#+ (.+)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def find_broken_links(page):
    """Return the relative links in `page` whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", read_prose(page)):
        relative_path, _, anchor = link.partition("#")
        target_path = page.parent / (relative_path or page.name)
        if not target_path.exists() or (anchor and anchor not in read_anchors(target_path)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse(page):
    for command_name, *arguments in read_command_arguments(page, "errnet-trt"):
        assert main.get_command(click.Context(main), command_name).make_context(command_name, arguments)
    for arguments in read_command_arguments(page, "make"):
        subprocess.run(["make", "--dry-run", "-C", ROOT, *arguments], check=True, capture_output=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    assert find_broken_links(page) == []


def test_link_check_detects_missing_files_and_anchors():
    Path("a.md").write_text("## FP16, or `--tune`\n```sh\n# comment\n```\n")
    valid_links = ["a.md", "a.md#fp16-or---tune", "#title"]
    broken_links = ["missing.md", "a.md#title", "a.md#comment", "#missing"]
    Path("b.md").write_text("# Title\n" + " ".join(f"[text]({link})" for link in valid_links + broken_links))
    assert find_broken_links(Path("b.md")) == broken_links


def test_architecture_source_paths_exist():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", read_prose(ROOT / "docs/architecture.md"))
    base_directories = [ROOT, ROOT / "errnet_trt", ROOT / "errnet_trt/backends/fused"]
    assert "results/journal.py" in paths
    assert [path for path in paths if not any((directory / path).exists() for directory in base_directories)] == []


@pytest.mark.full
def test_readme_commands_run_on_dataset_subset(shared_directory, trained_weights):
    for split, image_count, stride in (("Train", 24, 12), ("Test", 3, 33)):
        for directory_name in ("Image", "GT_Object"):
            directory = Path("COD10K", split, directory_name)
            directory.mkdir(parents=True)
            for path in sorted((shared_directory / "data" / directory).iterdir())[::stride][:image_count]:
                shutil.copyfile(path, directory / path.name)
    Path("weights.pth").symlink_to(trained_weights)
    Path("photos").symlink_to("COD10K/Test/Image")
    for arguments in read_command_arguments(ROOT / "README.md", "errnet-trt"):
        run_cli(shlex.join(arguments))
    assert len(list(Path("masks").iterdir())) == 3 and "S-measure" in Path("report.html").read_text()


@pytest.mark.parametrize(
    "page",
    [*(page for page in PAGES if read_code_blocks(page, "python")), FROZEN_EXAMPLES],
    ids=lambda page: page.name,
)
def test_python_examples_run(page, small_graph_path, fake_gpu):
    build()
    Path("photos").mkdir()
    for path, pixels in zip(("moth.jpg", "photos/a.jpg"), make_synthetic_pixels(2)):
        Image.fromarray(pixels).resize((90, 60)).save(path)
    network_input = make_synthetic_pixels(2).transpose(0, 3, 1, 2).astype("float32") / 255
    namespace = {"gpu_batch": GpuArray(fake_gpu.device, network_input)}
    for block in read_code_blocks(page, "python"):
        exec(block, namespace)
    assert namespace["mask"].shape == (60, 90)
