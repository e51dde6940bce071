import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[1]
FOLDERS = ("cosilo", "core", "flows", "learning", "privacy", "registry", "silos")


def test_no_two_classes_share_a_name():
    files = {file.resolve() for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")}
    nodes = (node for file in files for node in ast.parse(file.read_text()).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []
