"""Saves distributed checkpoints from one, two and four processes: `python save_distributed.py FOLDER`.

Each checkpoint `NAME` has the whole state dict beside it, in `NAME.pt`. The processes talk over loopback only.
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing.spawn import start_processes
from transformers import LlamaConfig, LlamaForCausalLM

State = dict[str, Any]


def llama() -> Any:
    """The same model in every process. Its vocabulary divides among neither two nor four."""
    torch.manual_seed(0)
    sizes: State = {"vocab_size": 67, "hidden_size": 32, "intermediate_size": 48}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4))


def train(model: Any) -> tuple[State, State]:
    """Takes one step, and returns the states of the model and of its optimiser."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    tokens = torch.arange(1, 17)[None]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    return get_state_dict(model, optimizer)


def shard(model: Any, mesh: Any) -> Any:
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def save(path: Path, saved: State, weights: State, **options: Any) -> None:
    dcp.save(saved, storage_writer=dcp.FileSystemWriter(path, sync_files=False, **options))
    whole = {name: value.full_tensor() if isinstance(value, DTensor) else value for name, value in weights.items()}
    if dist.get_rank() == 0:
        torch.save(whole, path.with_suffix(".pt"))


def save_fsdp(folder: Path, count: int) -> None:
    model = shard(llama(), init_device_mesh("cpu", (count,)))
    weights, optimizer = train(model)
    save(folder / f"fsdp-{count}", {"app": {"model": weights, "optim": optimizer}, "step": 1}, weights)
    # torchtitan puts the model's tensors at the top, beside the rest.
    flat = {**weights, "optimizer": optimizer, "train_state": {"step": torch.tensor(1)}}
    save(folder / f"flat-{count}", flat, weights, single_file_per_rank=False)
    if dist.get_rank() == 0:
        model.config.to_json_file(folder / "config.json")


def save_grids(folder: Path) -> None:
    """Checkpoints of four processes in a grid of two by two."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    weights, optimizer = train(shard(llama(), mesh))
    save(folder / "replicated", {"model": weights, "optimizer": optimizer}, weights, thread_count=2)

    model = llama()
    for layer in model.model.layers:
        plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
        parallelize_module(layer.mlp, mesh["tensor"], plan)
    weights, optimizer = train(shard(model, mesh["data"]))
    save(folder / "tensor-parallel", {"model": weights, "optimizer": optimizer}, weights)

    line = init_device_mesh("cpu", (4,))
    weights = {"scalar": torch.tensor(2.5), "nothing": torch.zeros(0, 3), "plain": torch.randn(3, 2)}
    # The first shape leaves some shards empty, and the last takes several blocks to write.
    for shape in [(1, 2, 5), (7, 9, 11), (3, 301, 503)]:
        whole = torch.randn(shape).bfloat16()
        for axis in range(3):
            weights[f"{shape[0]}.axis{axis}"] = distribute_tensor(whole, line, [Shard(axis)])
            for second in [Replicate(), Shard(0), Shard(1), Shard(2)]:
                weights[f"{shape[0]}.axis{axis}.{second}"] = distribute_tensor(whole, mesh, [Shard(axis), second])
    save(folder / "axes", {"model": weights}, weights)

    pieces = {"rows.weight": distribute_tensor(torch.randn(8, 4), line, [Shard(0)])}
    dcp.save(pieces, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "pieces"), save_distributed=True))


def save_wrapped(folder: Path) -> None:
    """A plain `state_dict()` keeps what the wrappers add to the names."""
    model = llama()
    weights = model.state_dict()
    for number, layer in enumerate(model.model.layers):
        model.model.layers[number] = checkpoint_wrapper(torch.compile(layer))
    wrapped = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
    save(folder / "wrapped", {"model": dict(wrapped.named_parameters())}, weights)


def run(rank: int, count: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store-{count}", rank=rank, world_size=count)
    save_fsdp(folder, count)
    if count == 1:
        save_wrapped(folder)
    if count == 4:
        save_grids(folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    for count in (1, 2, 4):
        # A forked process does not import the libraries again.
        start_processes(run, (count, Path(sys.argv[1]).resolve()), count, start_method="fork")
