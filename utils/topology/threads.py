"""Keeps NumPy's and SciPy's thread pools out of torch's way."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController


def one_blas_thread() -> AbstractContextManager:
    """Run BLAS on the calling thread. A class's products are small, and a woken pool spins on torch's cores."""
    return _blas().limit(limits=1)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")  # searches the loaded libraries, which takes milliseconds
