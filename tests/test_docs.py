import re
import shutil
from pathlib import Path

import pytest

from tests.support.rows import planted_rows, write_lines

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["auditing", "generation", "jax", "labelling", "training"])
def test_the_python_examples_run(page, tiny, detector_path, tmp_path, monkeypatch):
    """With a tiny model in place of each real one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("flowjax.detector.DETECTOR", detector_path)
    write_lines(tmp_path / "labelled.jsonl", planted_rows(20))
    shutil.copytree(tiny("text"), tmp_path / "model")
    examples = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert examples
    exec(re.sub(r'"(HuggingFaceTB|openai-community)/.*?"', '"model"', "".join(examples)), {})
