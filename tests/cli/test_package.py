"""The wheel, used from outside the checkout."""

import ast
import os
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import Distribution, packages_distributions
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from tutelage.cli import main

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(folder), versions=["standard"])
    assert wheel.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder / "site")
    return folder / "site"


def test_it_holds_every_file_of_the_package_and_nothing_else(installed):
    def files(folder):
        paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
        return {path.relative_to(folder).as_posix() for path in paths if not path.name.startswith(".")}

    found = files(installed / "tutelage")
    assert found == files(ROOT / "src/tutelage")
    assert found >= {"py.typed", "server/web/index.html", "report/page.html", "bundled/support_desk.csv"}
    assert {path.name for path in installed.iterdir()} == {"tutelage", f"tutelage-{PROJECT['version']}.dist-info"}


def test_its_command_runs_and_knows_its_version(installed, tmp_path):
    [command] = Distribution.at(next(installed.glob("*.dist-info"))).entry_points.select(name="tutelage")
    script = f"import {command.module} as cli; print(cli.__file__); cli.{command.attr}(['--version'])"
    environment = os.environ | {"PYTHONPATH": str(installed)}
    path, version = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment).splitlines()
    assert Path(path.decode()).is_relative_to(installed)
    assert version.decode() == PROJECT["version"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no bash")
@pytest.mark.parametrize(("typed", "completed"), [("qua", "quantize"), ("sft --lora", "--lora-rank")])
def test_bash_completes_commands_and_flags(tmp_path, monkeypatch, typed, completed):
    monkeypatch.setenv("HOME", str(tmp_path))
    main(["--install-completion", "--shell", "bash", "--output", str(tmp_path / "completion")])
    script = f"""
        source ~/.bashrc; COMP_WORDS=(tutelage {typed}); COMP_CWORD={len(typed.split())}
        $(complete -p tutelage | sed 's/.*-F //; s/ .*//'); echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == [completed]


def test_every_library_that_the_source_imports_is_declared():
    def modules(node):
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module]

    nodes = (node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    imported = {
        name.partition(".")[0]
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in modules(node)
    }
    declared = {canonicalize_name(Requirement(line).name) for line in PROJECT["dependencies"]}
    providers = packages_distributions()
    libraries = imported - sys.stdlib_module_names - {"tutelage", "triton"}  # torch brings Triton where it runs
    assert {name for name in libraries if not declared & set(map(canonicalize_name, providers[name]))} == set()


def test_the_pinned_versions_are_within_the_declared_ranges():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = {canonicalize_name(name): version for name, _, version in (line.partition("==") for line in lines)}
    for wanted in map(Requirement, PROJECT["dependencies"]):
        assert pins[canonicalize_name(wanted.name)] in wanted.specifier
    assert (ROOT / ".python-version").read_text().strip() in SpecifierSet(PROJECT["requires-python"])
