import pytest

from errnet_trt.system import cgroups, cpu


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/app", {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "800000 100000"}, 3),
        ("1:cpu:/docker/a", {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    ],
)
def test_cgroup_cpu_quota(tmp_path, groups, files, expected):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{name}": files[name] for name in files}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroups.get_cpu_quota(tmp_path) == expected


def test_cgroup_memory_limit(tmp_path):
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "2147483648"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroups.get_cgroup_memory_limit(tmp_path) == 2 << 30


@pytest.mark.parametrize(
    ("omp_threads", "quota", "expected"), [("", None, 8), ("3", None, 3), ("3,1", 2, 2), ("0", 4, 4), ("many", None, 8)]
)
def test_thread_count_is_minimum_of_limits(monkeypatch, omp_threads, quota, expected):
    monkeypatch.setattr(cpu.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(cpu, "get_cpu_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", omp_threads)
    assert cpu.get_core_count() == expected
