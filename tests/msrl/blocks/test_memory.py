import pytest

from msrl.blocks import memory
from msrl.errors import UsageError


def test_more_than_the_machine_is_refused_with_the_size():
    memory.require_memory(1024, "A buffer")
    with pytest.raises(UsageError, match=r"A buffer would need 512\.0 TiB"):
        memory.require_memory(2**49, "A buffer")


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 2**26}),
        ("3:cpu:/x\n2:memory:/outside/view", {"memory/memory.limit_in_bytes": 2**26}),
    ],
)
def test_control_group_limit(tmp_path, monkeypatch, membership, limits):
    for name, text in {"cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    memory.require_memory(2**26, "A buffer")
    with pytest.raises(UsageError, match=r"128\.0 MiB .* limited to 64\.0 MiB"):
        memory.require_memory(2**27, "A buffer")
