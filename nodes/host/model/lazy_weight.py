"""What stands in a meta model's layer for a tensor that is not there. Code that reads it gets the real one."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ....wansprint.util.errors import WanSprintError

if TYPE_CHECKING:
    from .runtime import Runtime

# These are answered without the values.
DESCRIBING = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "layout", "is_sparse"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "is_leaf", "is_quantized", "_version", "__hash__"),
}
OF_DEVICE = {"device", "is_cuda", "is_cpu", "is_meta"}
WRITING = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class LazyWeight(torch.nn.Parameter):
    """It has no memory. Each read converts the source anew, with the patches of the branch that is loaded."""

    runtime: "Runtime"
    key: str
    kept: Tensor | None = None
    """The values whose address was asked for."""

    def __new__(cls, like: Tensor, key: str, runtime: "Runtime") -> "LazyWeight":
        weight = Tensor._make_subclass(cls, torch.empty(like.shape, dtype=like.dtype, device="meta"), False)
        vars(weight).update(key=key, runtime=runtime)
        return weight

    def read(self) -> Tensor:
        return self.runtime.read(self.key, self.dtype, self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Parameter:
        return torch.nn.Parameter(self.read(), False)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(target := kwargs.get("out", first), LazyWeight):
            if name in DESCRIBING:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if name in OF_DEVICE:
                device = target.runtime.device if target.runtime.is_loaded else torch.device("cpu")
                return device if name == "device" else name == f"is_{device.type}"
            if name in ("data", "detach"):
                return target
            if "out" in kwargs or name in WRITING or (name.endswith("_") and not name.endswith("__")):
                raise WanSprintError(
                    f"Another node writes into the weight {target.key}, which a WanSprint model does not hold. "
                    "Put that node before WanSprint's nodes."
                )
            if name in ("data_ptr", "untyped_storage"):
                target.kept = target.read() if target.kept is None else target.kept
                return function(target.kept)
        args, kwargs = tree_map_only(LazyWeight, LazyWeight.read, (args, kwargs))
        return function(*args, **kwargs)


def keep_in_place(module: torch.nn.Module) -> None:
    """`to` and the like leave it alone: the patcher decides where its tensors are."""
    vars(module)["_apply"] = partial(_unchanged, weakref.ref(module))


def _unchanged(module: Callable[[], object], *_: object, **__: object) -> object:
    return module()


def converted(values: Tensor, source: Tensor) -> torch.nn.Parameter:
    """It takes the place of `source` while the model is loaded."""
    parameter = torch.nn.Parameter(values, False)
    vars(parameter)["made_from"] = source
    return parameter


def unconverted(tensor: Tensor) -> Tensor:
    """A lazy weight, unless another node has assigned a tensor."""
    return vars(tensor).get("made_from", tensor)
