import runpy
from pathlib import Path


def test_the_docs_list_every_rule():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "op_table.py"))
    assert script["page"]() == script["PAGE"].read_text(encoding="utf-8"), "run python docs/op_table.py"
