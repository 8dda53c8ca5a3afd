"""Shows what the ranks send each other through torch.distributed."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collectives(TorchDispatchMode):
    """Within its block, adds to `dtypes` the dtype of each tensor in a collective, except for scalars."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "c10d" in function.namespace:
            tensors = filter(torch.is_tensor, tree_leaves(arguments))
            self.dtypes.update(str(tensor.dtype) for tensor in tensors if tensor.numel() > 1)
        return function(*arguments, **options or {})
