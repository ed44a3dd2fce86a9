import re
import shutil
from pathlib import Path

import pytest

from flowjax.cli.arguments import build_parser
from tests.support.rows import planted_rows, write_lines

DOCS = Path(__file__).parents[1] / "docs"


PAGES = sorted(path.stem for path in DOCS.glob("*.md") if "```python" in path.read_text("utf-8"))


@pytest.mark.parametrize("page", PAGES)
def test_the_python_examples_run(page, tiny, detector_path, tmp_path, monkeypatch):
    """With a tiny model in place of each real one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("flowjax.detector.DETECTOR", detector_path)
    write_lines(tmp_path / "labelled.jsonl", planted_rows(24))
    shutil.copytree(tiny("text"), tmp_path / "model")
    examples = re.findall(
        r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text("utf-8"), re.DOTALL
    )
    assert examples
    exec(re.sub(r'"(HuggingFaceTB|openai-community)/.*?"', '"model"', "".join(examples)), {})


@pytest.mark.parametrize(
    "page", [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda p: p.stem
)
def test_the_commands_parse_and_the_links_lead_somewhere(page):
    text = page.read_text("utf-8")
    for command in re.findall(
        r"^(?:\.venv/bin/)?flowjax (\w+ .*--out .*?)(?:#.*)?$", text, re.MULTILINE
    ):
        build_parser().parse_args(re.sub(r"[][]", "", command).replace("TOKENS", "9").split())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / (target or page.name)
        assert linked.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
