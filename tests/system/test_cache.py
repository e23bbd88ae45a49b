import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from errnet_trt.system import cache


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.binary(min_size=1, max_size=200), st.data())
def test_corrupt_entry_is_a_cache_miss(content, data):
    cache.write_cache(path := Path("entries/a"), content)
    assert cache.read_cache(path) == content
    stored = path.read_bytes()
    index = data.draw(st.integers(0, len(stored) - 1))
    for corrupt in (
        stored[:index],
        stored[:index] + bytes([stored[index] ^ 1]) + stored[index + 1 :],
        bytes(len(stored)),
    ):
        path.write_bytes(corrupt)
        assert cache.read_cache(path) is None


@pytest.mark.parametrize(("edited_path", "expect_change"), [("lowering/qdq.py", True), ("cli/build.py", False)])
def test_code_version_depends_only_on_named_subpackages(monkeypatch, edited_path, expect_change):
    shutil.copytree(cache._PACKAGE_DIR, "package")
    monkeypatch.setattr(cache, "_PACKAGE_DIR", Path("package"))
    old_version = cache.hash_source_code.__wrapped__("graph", "lowering")
    Path("package", edited_path).write_text("changed = True")
    assert (cache.hash_source_code.__wrapped__("graph", "lowering") != old_version) == expect_change
