"""Only _base/torch_internals.py uses PyTorch's private names."""

import ast
import re
from pathlib import Path

import pytest
import torch

import covey
from covey._base import torch_internals

MODEL = torch.nn.Linear(1, 1)
OPTIMIZER = torch.optim.SGD(MODEL.parameters())
SCHEDULER = torch.optim.lr_scheduler.ChainedScheduler(
    [torch.optim.lr_scheduler.StepLR(OPTIMIZER, 1)]
)
OBJECTS = (
    *(torch, torch._C, torch.cuda, torch.overrides, torch.ops.aten.add.Tensor),
    *(MODEL, MODEL.weight, MODEL.weight.untyped_storage(), torch.TypedStorage),
    *(OPTIMIZER, OPTIMIZER.step, SCHEDULER),
)
# The names of ATen ops stand beside their rules. `re` has a `_compile`, and covey a `_values`.
OPS = {name for name in dir(torch) if hasattr(torch.ops.aten, name) and "foreach" not in name}
PRIVATE = {name for owner in OBJECTS for name in dir(owner) if re.match("_[^_]", name)}
PRIVATE = PRIVATE - OPS - {"_compile", "_values"} | {"_opt_called", "_untyped_storage"}
PRIVATE_PATH = re.compile(r"\btorch(\.\w+)*\._[^_]")


def private_uses(source):
    """Dotted paths into PyTorch's private parts, and its objects' private attributes."""
    for node in ast.walk(ast.parse(source)):
        name = path = ""
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            name, path = node.attr, ast.unparse(node)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = path = node.value
        elif isinstance(node, ast.Import | ast.ImportFrom):
            path = " ".join(f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
        if name in PRIVATE or PRIVATE_PATH.search(path):
            yield path


@pytest.mark.slow
def test_no_other_file_uses_a_private_name_of_pytorch():
    files = Path(covey.__file__).parent.rglob("*.py")
    found = {file: list(private_uses(file.read_text())) for file in files}
    assert found.pop(Path(torch_internals.__file__))
    # That one is of Lightning's logger, and no tensor's.
    found[Path(covey.__file__).with_name("lightning.py")].remove("logger._version")
    assert {file.name: uses for file, uses in found.items() if uses} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import torch._dynamo",
        "from torch.utils import _pytree",
        "from torch.utils._python_dispatch import TorchDispatchMode",
        "torch.backends._anything()",
        "tensor._version",
        "layer._buffers",
        "getattr(scheduler, '_last_lr')",
        "import_module('torch._dynamo')",
    ],
)
def test_a_private_name_is_found(line):
    assert list(private_uses(line))
