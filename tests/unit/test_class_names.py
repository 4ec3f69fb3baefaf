import ast
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_public_class_name_is_defined_once_in_the_source():
    paths_by_name = defaultdict(list)
    for package in ROOT.glob("*/__init__.py"):
        for path in package.parent.rglob("*.py"):
            for node in ast.parse(path.read_text()).body:
                if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                    paths_by_name[node.name].append(str(path.relative_to(ROOT)))
    assert "RequestWorkflow" in paths_by_name
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}
