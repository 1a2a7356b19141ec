"""The wheel has what its users expect, and every place names the same version."""

import email
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]


def test_the_command_the_changelog_and_the_greeting_have_the_projects_version():
    printed = subprocess.check_output([sys.executable, "-m", "sexton", "--version"], text=True)
    assert printed == f"sexton {VERSION}\n"
    assert re.search(r"(?m)^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1] == VERSION
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("src/**/*.py"))
    assert re.findall(r'(?m)^VERSION = "(.*)"', source) == [VERSION]


def test_the_wheel_has_every_file_of_the_package_and_its_metadata(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    info = f"sexton-{VERSION}.dist-info"
    with zipfile.ZipFile(tmp_path / f"sexton-{VERSION}-py3-none-any.whl") as wheel:
        names = set(wheel.namelist())
        metadata = email.message_from_bytes(wheel.read(f"{info}/METADATA"))
    files = [path for path in ROOT.glob("src/**/*.*") if "__pycache__" not in path.parts]
    assert {str(path.relative_to(ROOT / "src")) for path in files} <= names
    assert {"sexton/py.typed", f"{info}/licenses/LICENSE", f"{info}/entry_points.txt"} <= names
    assert metadata["License-Expression"] == "MIT"
    assert metadata["Description-Content-Type"] == "text/markdown"
