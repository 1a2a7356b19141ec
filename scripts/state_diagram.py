"""Draws the job states in docs/architecture.md from the transition table."""

import re
from pathlib import Path

from sexton.core.transitions import TABLE

PAGE = Path(__file__).resolve().parent.parent / "docs" / "architecture.md"


def diagram() -> str:
    arrows = [f"    {was} --> {to}: {how}" for was, row in TABLE.items() for how, to in row.items()]
    return "\n".join(["```mermaid", "stateDiagram-v2", *arrows, "```"])


def redrawn(page: str) -> str:
    text, count = re.subn(r"```mermaid\nstateDiagram.*?```", diagram(), page, flags=re.DOTALL)
    if count != 1:
        raise SystemExit(f"{PAGE} must have one state diagram, but has {count}")
    return text


if __name__ == "__main__":
    PAGE.write_text(redrawn(PAGE.read_text("utf-8")), "utf-8")
