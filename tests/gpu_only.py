"""A pytest plugin for scripts/check_gpu.sh. It keeps only the tests that are skipped for want of a GPU."""

import re


def pytest_collection_modifyitems(items):
    def needs_gpu(item):
        return any(re.search("GPU|CUDA", mark.kwargs.get("reason", "")) for mark in item.iter_markers("skipif"))

    items[:] = filter(needs_gpu, items)
