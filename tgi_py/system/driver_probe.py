"""A program that queries the NVIDIA driver through ctypes, and prints the answer as JSON.

`devices` runs it as a child process, since a broken driver can hang or kill its caller.
"""

import ctypes
import json

DRIVER_LIBRARY = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # CUdevice_attribute: the two parts of the compute capability


def query_driver() -> tuple[int, list[tuple[str, int, tuple[int, int]]], int]:
    """A CUresult, each GPU's (name, bytes, compute capability), and the driver's CUDA version.

    The version is 1000 * major + 10 * minor.
    """
    driver, count, version = ctypes.CDLL(DRIVER_LIBRARY), ctypes.c_int(), ctypes.c_int()
    if status := (
        driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuInit(0)
        or driver.cuDeviceGetCount(ctypes.byref(count))
    ):
        return status, [], version.value
    gpus = []
    for index in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
        if status := (
            driver.cuDeviceGet(ctypes.byref(device), index)
            or driver.cuDeviceGetName(name, len(name), device)
            or driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
            or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
            or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        ):
            return status, [], version.value
        gpus.append((name.value.decode(), memory.value, (major.value, minor.value)))
    return 0, gpus, version.value


if __name__ == "__main__":
    print(json.dumps(query_driver()))
