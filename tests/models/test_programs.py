import pytest

from flowjax.models import programs


@pytest.mark.parametrize(("limit", "cleared"), [(100, []), (15, [True])])
def test_programs_are_dropped_only_near_the_limit(limit, cleared, tmp_path, monkeypatch):
    calls = []
    for name, text in (("MAPPINGS", "mapping\n" * 10), ("LIMIT", f"{limit}\n")):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(programs, name, tmp_path / name)
    monkeypatch.setattr("jax.clear_caches", lambda: calls.append(True))
    programs.make_room_for_programs()
    assert calls == cleared
