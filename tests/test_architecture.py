import ast

from oracles import ROOT

# A module may import only from its own entry and those after it.
LAYERS = [
    "__main__",
    "cli",
    "__init__",
    "jobs",
    "deploy",
    "recovery",
    "permutation",
    "training",
    "channels",
    "data",
    "models",
    "reporting",
    "sparsity",
    "checkpoint",
    "spec spec_file",
    "spec_values",
    "pattern globs",
    "usercode progress workers",
    "errors",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def test_imports_point_down():
    for path in (ROOT / "prunecli").rglob("*.py"):
        own = path.relative_to(ROOT / "prunecli").parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("prunecli."):
                assert DEPTH[node.module.split(".")[1]] >= DEPTH[own], f"{path} imports {node.module}"
