import os
import shutil
from pathlib import Path

import pytest

from scripts import gpu_bundle


@pytest.fixture
def part_paths():
    Path("photos").mkdir()
    Path("photos/a.jpg").write_bytes(b"photo")
    Path("weights.bin").write_bytes(os.urandom(5 << 19))
    gpu_bundle.main(["pack", "bundle", "--sets", "--data", "weights.bin", "photos", "--part-mib", "1"])
    return sorted(Path("bundle").iterdir())


def transfer_part(path):
    shutil.rmtree("incoming", ignore_errors=True)
    Path("incoming").mkdir()
    shutil.copy(path, "incoming")
    gpu_bundle.main(["unpack", "incoming", "host"])


def test_parts_arrive_one_at_a_time_in_any_order(part_paths):
    assert len(part_paths) == 3 and max(path.stat().st_size for path in part_paths) == 1 << 20
    for path in reversed(part_paths):
        assert not Path("host/data").exists()
        transfer_part(path)
    assert Path("host/data/weights.bin").read_bytes() == Path("weights.bin").read_bytes()
    assert Path("host/data/photos/a.jpg").read_bytes() == b"photo"


def test_truncated_part_is_rejected_until_it_is_sent_again(part_paths):
    shutil.copytree("bundle", "damaged")
    os.truncate(Path("damaged", part_paths[1].name), 1000)
    with pytest.raises(SystemExit, match="Send its parts again"):
        gpu_bundle.main(["unpack", "damaged", "host"])
    assert not Path("host/data").exists()
    transfer_part(part_paths[1])
    assert Path("host/data/weights.bin").read_bytes() == Path("weights.bin").read_bytes()


def test_packing_again_replaces_only_earlier_parts(part_paths):
    Path("bundle/data-notes.txt").touch()
    gpu_bundle.main(["pack", "bundle", "--sets", "--data", "photos"])
    assert sorted(path.suffix for path in Path("bundle").iterdir()) == [".1-of-1", ".txt"]
