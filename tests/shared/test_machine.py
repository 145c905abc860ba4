"""The cores and memory that a process may use."""

import pytest

from baton_shared.machine import free_memory, usable_cores

MB = 1 << 20
VERSION_2 = {
    "proc/self/cgroup": "0::/pod/box\n",
    "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/box/memory.current": "1",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
    "sys/fs/cgroup/pod/memory.max": f"{100 * MB}",
    "sys/fs/cgroup/pod/memory.current": f"{60 * MB}",
    "sys/fs/cgroup/pod/memory.stat": f"anon 5\nactive_file {4 * MB}\ninactive_file {6 * MB}\n",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/docker/box\n3:cpu,cpuacct:/docker/box\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MB}",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{60 * MB}",
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {10 * MB}\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_containers_limits_bound_cores_and_memory(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (1, 50 * MB)


def test_a_system_with_no_cgroups_has_the_whole_machine(tmp_path):
    assert usable_cores(tmp_path) >= 1 and free_memory(tmp_path) > 100 * MB


@pytest.mark.parametrize(("allowed", "cores"), [({0, 1, 2, 3}, 4), ({0, 1, 8, 9}, 2), (set(range(16)), 8)])
def test_two_hardware_threads_of_one_allowed_core_count_once(tmp_path, monkeypatch, allowed, cores):
    for cpu in range(16):
        topology = tmp_path / f"sys/devices/system/cpu/cpu{cpu}/topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: allowed, raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 8)
    assert usable_cores(tmp_path) == cores
