"""Who answers the calls that are meant for the upstream. It is kept in the workspace, so a restart changes nothing."""

from pathlib import Path
from typing import Literal

from tutelage.formats.files import check_version, read_json, write_json
from tutelage.server.body import Body

FORMAT_VERSION = 1


class Routing(Body):
    mode: Literal["record", "shadow", "take_over"]
    model: str = ""  # ours
    replaces: str = ""  # the name that the app asks for. Empty for any


class RoutingFile:
    def __init__(self, workspace: Path) -> None:
        self._path = workspace / "routing.json"
        stored = read_json(self._path) or {"format_version": FORMAT_VERSION, "mode": "record", "since": 0}
        check_version(self._path, stored.pop("format_version"), FORMAT_VERSION)
        self.since: int = stored.pop("since")  # the number of the last completion from before this routing
        self.routing = Routing(**stored)

    def change(self, routing: Routing, since: int) -> None:
        write_json(self._path, {"format_version": FORMAT_VERSION, "since": since} | routing.model_dump())
        self.since, self.routing = since, routing
