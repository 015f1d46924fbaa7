import subprocess
import sys
from pathlib import Path

CHECK = "import op_table; assert op_table.page() == op_table.PAGE.read_text(encoding='utf-8')"


def test_the_table_of_ops_is_up_to_date():
    """It runs in a process of its own, since other tests declare ops."""
    done = subprocess.run([sys.executable, "-B", "-c", CHECK], cwd=Path(__file__).parents[2] / "docs", check=False)
    assert done.returncode == 0, "run python docs/op_table.py"
