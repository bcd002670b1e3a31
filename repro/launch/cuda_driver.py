"""Asks NVIDIA's driver what it can run, before gigabytes of torch are installed. It needs only the standard library."""

from __future__ import annotations

import ctypes


def problem(cuda_major: int) -> str:
    """Why a torch that is built for this major version of CUDA would find no GPU here, or the empty string."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return f"there is no NVIDIA driver ({error})"
    status = driver.cuInit(0)
    if status:
        reason = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.pointer(reason))
        return f"the NVIDIA driver says: {(reason.value or b'').decode()} (error {status})"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.pointer(version))
    major, minor = divmod(version.value // 10, 100)  # 12040 is CUDA 12.4
    if major < cuda_major:
        return (
            f"the NVIDIA driver runs CUDA {major}.{minor}, and the pinned torch needs {cuda_major}.0. "
            "Update the driver, or install a torch that fits it and add --no-venv"
        )
    return ""
