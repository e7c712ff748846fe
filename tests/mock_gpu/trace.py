"""Records what runs on the mock H100: kernels with their bytes and FLOPs, and collectives."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tests.mock_gpu.libraries import cubin, launch_listeners, runtime

# These take only a shape from their first argument, or overwrite it.
_FIRST_IS_UNREAD = {"copy_", "fill_", "zero_", "uniform_", "normal_", "bernoulli_", "random_"}
_FIRST_IS_UNREAD |= {"exponential_", "_foreach_copy_", "_foreach_zero_"}
# These read as much of their first argument as they return.
_GATHERS = {"index", "index_select", "gather", "embedding", "take"}
# These touch as much of their first argument as their largest other one holds.
_SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "index_copy_", "scatter_"}
_SCATTERS |= {"scatter_add_", "scatter_reduce_"}


class Kernel(NamedTuple):
    name: str
    where: str  # The line of generated code that launches it, or the operation's first shapes.
    is_generated: bool
    is_product: bool  # A matrix product, a convolution or attention.
    bytes: int
    flops: int
    launches: int


class Collective(NamedTuple):
    name: str
    bytes: int  # Of its largest tensor.
    is_hidden: bool = False  # Whether a matrix product of its backward pass follows it.


@dataclass
class Activity:
    kernels: Counter = field(default_factory=Counter)  # How often each ran.
    collectives: list = field(default_factory=list)
    attention: list = field(default_factory=list)  # The backend and the queries of each call.
    cubins: dict = field(default_factory=dict)  # The architecture and first bytes of each.

    @property
    def flops(self):
        return sum(kernel.flops * count for kernel, count in self.kernels.items())

    @property
    def bytes(self):
        """What the kernels other than matrix products and attention read and write."""
        return sum(each.bytes * n for each, n in self.kernels.items() if not each.is_product)

    @property
    def launches(self):
        return sum(kernel.launches * count for kernel, count in self.kernels.items())

    @property
    def operations(self):
        return {kernel.name for kernel in self.kernels}


class Trace(TorchDispatchMode):
    """Sees eager operations, and all that compiled code calls. With `cubins`, each generated kernel
    is also compiled to machine code.
    """

    supports_higher_order_operators = True

    def __init__(self, cubins=False):
        super().__init__()
        self.activity, self._cubins = Activity(), cubins
        self._backward, self._unhidden = -1, []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __enter__(self):
        if self._generated not in launch_listeners:  # Dynamo leaves and enters it again.
            launch_listeners.append(self._generated)
        return super().__enter__()

    def __exit__(self, *error):
        launch_listeners.remove(self._generated)
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        if set(types) - {torch.Tensor, torch.nn.Parameter}:
            return NotImplemented  # An fp8 tensor then turns it into plain operations.
        if isinstance(operation, torch._ops.HigherOrderOperator):
            return self._higher_order(operation, arguments, options)
        before = runtime.mock_launches()
        result = operation(*arguments, **options)
        if operation.namespace in ("c10d", "_c10d_functional"):
            self._collective(operation, (arguments, result))
        elif launches := runtime.mock_launches() - before:
            self._eager(operation, arguments, options, result, launches)
        return result

    def _higher_order(self, operation, arguments, options):
        """Such as one that reruns a random operation. It counts as one kernel."""
        before = runtime.mock_launches()
        result = operation(*arguments, **options)
        moved, launches = _size(arguments) + _size(result), runtime.mock_launches() - before
        self.activity.kernels[Kernel(operation.name(), "", False, False, moved, 0, launches)] += 1
        return result

    def _generated(self, kernel, where):
        name, moved = kernel.fn.__name__, round(1e9 * kernel.inductor_meta["kernel_num_gb"])
        self.activity.kernels[Kernel(name, where, True, False, moved, 0, 1)] += 1
        if self._cubins and kernel.filename not in self.activity.cubins:
            code, architecture = cubin(kernel)
            self.activity.cubins[kernel.filename] = architecture, code[:4]

    def _eager(self, operation, arguments, options, result, launches):
        name, flops = operation.overloadpacket.__name__, 0
        if formula := flop_registry.get(operation.overloadpacket):
            inputs = {key: value for key, value in options.items() if key != "out"}
            flops = formula(*arguments, **inputs, out_val=result)
            self._hide_collectives()
        if name.startswith("_scaled_dot_product_") and not name.endswith("_backward"):
            self.activity.attention.append((name.split("_")[4], arguments[0].shape[-2]))
        where = ", ".join(map(_described, _tensors((arguments, result))[:3]))
        moved = _bytes_moved(operation, arguments, options, result)
        kernel = Kernel(name, where, False, formula is not None, moved, flops, launches)
        self.activity.kernels[kernel] += 1

    def _collective(self, operation, tensors):
        name = operation.overloadpacket.__name__
        if name == "wait_tensor" or not (sizes := [each.nbytes for each in _tensors(tensors)]):
            return
        if (backward := torch._C._current_graph_task_id()) != -1:
            self._unhidden.append((backward, len(self.activity.collectives)))
        self.activity.collectives.append(Collective(name, max(sizes)))

    def _hide_collectives(self):
        collectives = self.activity.collectives
        for backward, number in self._unhidden:
            if backward == torch._C._current_graph_task_id():
                collectives[number] = collectives[number]._replace(is_hidden=True)
        self._unhidden.clear()


def _bytes_moved(operation, arguments, options, result):
    """Each input is read once, and each output written once."""
    name, schema = operation.overloadpacket.__name__, operation._schema.arguments
    given = dict(zip((each.name for each in schema), arguments, strict=False)) | options
    read = {each.name: given.get(each.name) for each in schema if not each.is_out}
    written = {e.name: given.get(e.name) for e in schema if e.alias_info and e.alias_info.is_write}
    first = schema[0].name
    if name.startswith("_fused_"):  # An optimizer changes its gradients only to unscale them.
        written.pop("grads", None)
    outputs = _size((written, result))
    if name in _FIRST_IS_UNREAD or name.endswith("_like") or name.startswith("new_"):
        del read[first]
    elif name in _GATHERS:
        del read[first]
        outputs *= 2
    elif name in _SCATTERS:
        count = max(each.numel() for each in _tensors(arguments[1:]))
        adds = "add" in name or "reduce" in name or given.get("accumulate", False)
        outputs = count * read.pop(first).element_size() * (1 + adds)
    return _size(read) + outputs


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_cuda]


def _size(tree):
    """Of the distinct tensors. One that is broadcast counts as what it stores."""
    distinct = {(each.data_ptr(), each.shape, each.stride()): each for each in _tensors(tree)}
    return sum(map(_stored_bytes, distinct.values()))


def _stored_bytes(tensor):
    size = tensor.element_size()
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)
    return size


def _described(tensor):
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}".replace(" ", "")
