"""cuDNN's FP8 attention, through the nvidia-cudnn-frontend package. It takes one scale for a whole tensor."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .quantize import FP8, FP8_MAX


def cudnn_fp8_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    run = _plan(q.device, len(q), heads, q.shape[1] // heads)
    (q8, q_scale), (k8, k_scale), (v8, v_scale) = map(_quantized, (q, k - k.mean(0), v))
    p_scale, out = torch.full_like(v_scale, 1 / FP8_MAX), torch.empty_like(q8)
    # The result is a mean of rows of V, so V's scale holds it.
    run([q8, k8, v8, q_scale, k_scale, v_scale, p_scale, 1 / p_scale, 1 / v_scale, out])
    return out.to(q.dtype).mul_(v_scale)


def _quantized(x: Tensor) -> tuple[Tensor, Tensor]:
    low, high = x.aminmax()
    # With room to spare, since the division rounds and FP8 has no infinity.
    scale = torch.maximum(-low, high).float().clamp_min(1e-12) / (0.98 * FP8_MAX)
    return (x / scale).to(FP8, memory_format=torch.contiguous_format), scale


@functools.lru_cache(maxsize=8)
def _plan(device: torch.device, tokens: int, heads: int, size: int) -> Callable[[Sequence[Tensor]], None]:
    import cudnn

    fp8, fp32 = cudnn.data_type.FP8_E4M3, cudnn.data_type.FLOAT
    shape, strides, single = [1, heads, tokens, size], [tokens * heads * size, size, heads * size, 1], [1, 1, 1, 1]
    with torch.cuda.device(device):
        handle = cudnn.create_handle()
        graph = cudnn.pygraph(io_data_type=fp8, intermediate_data_type=fp32, compute_data_type=fp32, handle=handle)
        inputs = [graph.tensor(dim=shape, stride=strides, data_type=fp8) for _ in "qkv"]
        inputs += [graph.tensor(dim=single, stride=single, data_type=fp32) for _ in range(6)]
        out, _, *peaks = graph.sdpa_fp8(*inputs, generate_stats=False, attn_scale=size**-0.5)
        out.set_output(True).set_dim(shape).set_stride(strides).set_data_type(fp8)
        for peak in peaks:
            peak.set_output(True).set_dim(single).set_stride(single).set_data_type(fp32)
        graph.build([cudnn.heur_mode.A])

    def run(tensors: Sequence[Tensor]) -> None:
        workspace = torch.empty(max(1, graph.get_workspace_size()), dtype=torch.uint8, device=device)
        unused = [torch.empty(single, device=device) for _ in peaks]
        with torch.cuda.device(device):
            cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
            graph.execute(dict(zip([*inputs, out, *peaks], [*tensors, *unused], strict=True)), workspace, handle=handle)

    return run
