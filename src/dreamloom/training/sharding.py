"""FSDP: spreading a model's weights, gradients and optimiser state over the processes."""

import torch
from torch import Tensor, nn


def shard(root: nn.Module, device: torch.device, processes: int) -> None:
    """Each member of a `ModuleList`, such as a transformer's block, is gathered on its own and only while in use."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (processes,))
    blocks = [block for each in root.modules() if isinstance(each, nn.ModuleList) for block in each]
    for module in (*reversed(blocks), root):
        if type(module).forward is not nn.Module.forward:
            fully_shard(module, mesh=mesh)


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor that may be sharded. If it is, every process must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def like(tensor: Tensor, model: Tensor) -> Tensor:
    """This process's part of a whole tensor, where `model` is sharded and has its shape."""
    if not (hasattr(model, "device_mesh") and hasattr(model, "placements")) or tensor.shape != model.shape:
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), model.device_mesh, model.placements, src_data_rank=None)
