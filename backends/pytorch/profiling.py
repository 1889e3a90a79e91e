"""Where the time of PyTorch's steps goes."""

from collections.abc import Callable

import torch


def profile(run: Callable[[], None]) -> dict[str, float]:
    """Seconds by operator, each without those that it calls. A GPU's kernels have their own names."""
    on_gpu = torch.cuda.is_initialized()
    activities = torch.profiler.supported_activities() if on_gpu else [torch.profiler.ProfilerActivity.CPU]
    # A span's own time is whatever its operators leave.
    rest = torch.profiler.record_function("outside any operator")
    with torch.profiler.profile(activities=activities) as profiler, rest:
        run()
    seconds: dict[str, float] = {}
    for row in profiler.key_averages():
        on_host = row.device_type == torch.autograd.DeviceType.CPU
        if row.is_user_annotation and not on_host:
            continue  # it spans kernels that are counted already
        # A compiled graph's label ends in a hash of its code, which may differ between the sides.
        name = "compiled graph" if row.key.startswith("## Call CompiledFxGraph") else row.key
        own = row.self_cpu_time_total if on_host else row.self_device_time_total
        seconds[name] = seconds.get(name, 0.0) + own / 1e6
    return seconds
