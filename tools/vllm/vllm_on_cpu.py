"""Builds vLLM's own model classes where there is no GPU, so that their loaders can run. No kernel runs.

Start it through the `python` script beside it.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
import vllm.triton_utils
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.kernels.linear.mixed_precision.cpu import CPUWNA16LinearKernel
from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl
from vllm.model_executor.layers.quantization.online.requantization import skip_checkpoint_backend_selection
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.utils.torch_utils import set_default_torch_dtype


def _relax_the_platform() -> None:
    """The CPU platform insists on triton-cpu and refuses sparse attention. Neither holds any weight."""
    platform = type(current_platform)
    check = platform.check_and_update_config
    choose_backend = platform.get_attn_backend_cls

    def check_without_triton(config: Any) -> None:
        vllm.triton_utils.HAS_TRITON = True
        try:
            check(config)
        finally:
            vllm.triton_utils.HAS_TRITON = False

    def choose_dense_backend(chosen: Any, attn_selector_config: Any, **more: Any) -> Any:
        return choose_backend(chosen, attn_selector_config._replace(use_sparse=False), **more)

    platform.check_and_update_config = staticmethod(check_without_triton)
    platform.get_attn_backend_cls = staticmethod(choose_dense_backend)
    create = MLACommonImpl.__init__
    MLACommonImpl.is_sparse = True
    MLACommonImpl.__init__ = lambda *given, topk_indices_buffer=None, index_group_builder=None, **more: create(
        *given, **more
    )
    # The wheel has no kernels for a CPU, and these are looked up while a model is built.
    for kernel in ("gelu_new", "gelu_fast", "gelu_quick"):
        setattr(torch.ops._C, kernel, None)
    # The CPU's kernel for INT4 wants sizes that are multiples of 32, where the GPU's pads them.
    CPUWNA16LinearKernel.can_implement = classmethod(lambda *_: (True, None))
    # Otherwise each new architecture imports vLLM again, in a process of its own.
    registry._run_in_subprocess = lambda work: work()


_relax_the_platform()


def engine_config(folder: str, **options: Any) -> Any:
    arguments = EngineArgs(
        model=folder,
        skip_tokenizer_init=True,
        enforce_eager=True,
        dtype="bfloat16",
        max_model_len=64,
        use_tqdm_on_load=False,
        **options,
    )
    return arguments.create_engine_config()


@contextlib.contextmanager
def building(config: Any) -> Iterator[None]:
    """The state in which vLLM's workers create a model and load its weights."""
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        if not torch.distributed.is_initialized():
            init_distributed_environment(1, 0, f"file://{tempfile.mkdtemp()}/store", 0, "gloo")
        # Only a mixture of experts gets an expert group, so the groups are made anew for each model.
        destroy_model_parallel()
        ensure_model_parallel_initialized(1, 1)
        with skip_checkpoint_backend_selection():
            yield
