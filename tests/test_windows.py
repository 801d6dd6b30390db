"""What only Windows does, played on any system."""

from pathlib import Path

import pytest

from tutelage.errors import UserError
from tutelage.formats import files
from tutelage.text import template


@pytest.mark.parametrize("refusals", [2, 3])
def test_a_file_that_another_process_has_open_is_waited_for(tmp_path, monkeypatch, refusals):
    files.write_text(path := tmp_path / "run.json", "old")
    replace, tries = Path.replace, []

    def while_it_is_open(source, target):
        tries.append(target)
        if len(tries) <= refusals:
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(files, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(Path, "replace", while_it_is_open)
    if refusals == 2:
        files.write_text(path, "new")
    else:
        with pytest.raises(UserError, match="Access is denied"):
            files.write_text(path, "new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["new" if refusals == 2 else "old"]


def test_a_template_may_ask_for_a_day_without_its_zero():
    assert template._strftime_now("%-d") == str(int(template._strftime_now("%d")))
