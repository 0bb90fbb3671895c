from subprocess import CalledProcessError

import pytest
import torch

from trainsweep.process.failures import explain


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ("unable to write to file </torch_1_2_0>: No space left on device (28)", "--shm-size"),
        ("unable to resize file </torch_1_2_0> to the right size: File too large", "--shm-size"),
        ("unable to allocate shared memory(shm) for file </torch_1_2_0>", "--shm-size"),
        ("DataLoader worker (pid 7) is killed by signal: Bus error.", "--shm-size"),
        ("unable to open shared memory object </torch_1_2_0>: Too many open files", "ulimit -n"),
        ("received 0 items of ancdata", "ulimit -n"),
    ],
)
def test_each_way_that_torch_words_a_shortage_gets_its_remedy(message, remedy):
    outcome = explain(RuntimeError(message))
    assert (outcome.status, remedy in outcome.reason) == ("failed", True)


def test_a_file_of_the_users_that_cannot_be_written_is_not_blamed_on_shared_memory():
    assert "--shm-size" not in explain(RuntimeError("unable to write to file <cache.bin>")).reason


@pytest.mark.parametrize(
    "message",
    [
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "CURAND_STATUS_ALLOCATION_FAILED",
        "NVJPEG_STATUS_ALLOCATOR_FAILURE",
        "CUDA_ERROR_OUT_OF_MEMORY",
    ],
)
def test_a_librarys_failed_allocation_is_out_of_memory(message):
    assert explain(RuntimeError(message)).status == "out_of_memory"


@pytest.mark.parametrize("kind", [RuntimeError, torch.OutOfMemoryError])
def test_a_kernels_shared_memory_is_neither_dev_shm_nor_the_gpus_memory(kind):
    outcome = explain(kind("out of resource: shared memory, Required: 131072, Hardware limit: 9"))
    assert (outcome.status, "/dev/shm" in outcome.reason) == ("skipped", False)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("C++ compile error\n\nfatal error: Python.h: No such file or directory"),
        RuntimeError("fatal error: 'Python.h' file not found"),
        CalledProcessError(1, ["gcc", "cuda_utils.c", "-I/absent/include/python3.12"]),
    ],
)
def test_missing_python_headers_skip_compile_with_the_remedy(error):
    outcome = explain(error)
    assert (outcome.status, "-dev" in outcome.reason) == ("skipped", True)


def test_another_compiler_error_is_not_blamed_on_the_headers(tmp_path):
    (folder := tmp_path / "include/python3.12").mkdir(parents=True)
    (folder / "Python.h").touch()
    assert explain(CalledProcessError(1, ["gcc", f"-I{folder}"])).status == "failed"
