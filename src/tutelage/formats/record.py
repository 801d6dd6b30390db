"""run.json: the record of the run that wrote a folder."""

from pathlib import Path
from typing import Any

from tutelage.formats.files import check_version, read_json

Record = dict[str, Any]

RECORD, FORMAT_VERSION = "run.json", 2


def read_record(folder: Path) -> Record:
    """Empty if the folder has no run.json, or another program's."""
    record = read_json(folder / RECORD)
    if not isinstance(record, dict) or record.get("made_by") != "tutelage":
        return {}
    check_version(folder / RECORD, record["format_version"], FORMAT_VERSION)
    return record
