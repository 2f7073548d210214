"""The package's imports go one way, those inside functions included."""

import ast
import graphlib
import pathlib

import pytest

import jax_cluster

# A module may import from its own layer and from later ones.
LAYERS = (
    "top",
    "adapters",
    "api",
    "vjp",
    "kernel",
    "definition",
    "_cache",
    "_pipeline",
    "primitives",
    "_runtime",
)
# Any other file of an operation is a part of its definition, such as its operands or its reference.
OPERATION_LAYERS = (
    {"adapters": "adapters", "api": "api", "kernel": "kernel"}
    | dict.fromkeys(["vjp", "launch", "forward", "backward", "chunks", "recipe"], "vjp")
    | dict.fromkeys(["einsum", "mlp"], "api")
)
SOURCES = {
    ".".join(file.relative_to(root.parent).with_suffix("").parts).removesuffix(".__init__"): file.read_text()
    for root in [pathlib.Path(jax_cluster.__file__).parent]
    for file in root.rglob("*.py")
}


def imports(module, sources):
    for node in ast.walk(ast.parse(sources[module])):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in sources)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                if name in sources:
                    yield name
                elif node.module in sources and name != "jax_cluster._ext":
                    yield node.module


def place(module):
    """The module's operation, if it has one, and the index of its layer."""
    match module.split(".")[1:]:
        case ["_ops", operation, "cudnn", file]:  # A back end with a `vjp` of its own.
            return operation, LAYERS.index(OPERATION_LAYERS.get(file, "kernel"))
        case ["_ops", operation, part, *_]:
            return operation, LAYERS.index(OPERATION_LAYERS.get(part, "definition"))
        case [package, *_] if package in LAYERS:
            return None, LAYERS.index(package)
    return None, 0


def faults(sources):
    graph = {module: sorted(set(imports(module, sources))) for module in sources}
    for module, imported in graph.items():
        operation, layer = place(module)
        for other in imported:
            other_operation, other_layer = place(other)
            # An operation may reuse another's kernel and launches, but not its interface.
            is_foreign = operation and other_operation not in (None, operation)
            if other_layer < (max(layer, LAYERS.index("vjp")) if is_foreign else layer):
                yield f"{module} imports {other}"
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        yield f"a cycle: {' <- '.join(error.args[1])}"


def test_imports_go_down_the_layers_and_form_no_cycle():
    assert list(faults(SOURCES)) == []


@pytest.mark.parametrize(
    ("module", "statement", "fault"),
    [
        ("_ops.im2col.kernel.call", "from jax_cluster._ops.im2col import vjp", "imports"),
        ("_ops.im2col.api", "import jax_cluster._ops.matmul.api", "imports"),
        ("_cache.pools", "from jax_cluster._ops.decode.operands import Options", "imports"),
        ("_runtime.driver", "from jax_cluster.primitives import ring", "imports"),
        ("_cache.pools", "from jax_cluster._cache.kv_cache import KVCache", "a cycle"),
    ],
)
def test_a_wrong_import_in_a_function_is_found(module, statement, fault):
    module = f"jax_cluster.{module}"
    changed = SOURCES | {module: f"{SOURCES[module]}\ndef late():\n    {statement}\n"}
    assert any(fault in found and module in found for found in faults(changed))
