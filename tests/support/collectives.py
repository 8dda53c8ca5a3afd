"""Shows what the ranks send each other through torch.distributed."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Collectives(TorchDispatchMode):
    """Within its block, notes the dtype and the size of each tensor in a collective, except for scalars."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.bytes = set(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if "c10d" in function.namespace:
            tensors = [each for each in tree_leaves(arguments) if torch.is_tensor(each) and each.numel() > 1]
            self.dtypes.update(str(tensor.dtype) for tensor in tensors)
            self.bytes += sum(tensor.nbytes for tensor in tensors)
        return function(*arguments, **options or {})
