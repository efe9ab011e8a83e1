"""Processes that work ahead of their caller. They start once, serve every pass, and end with the program.

Each is a new interpreter on a pair of pipes, on every system. The alternatives each fail somewhere:
- A fork copies the locks of threads that it does not copy, and CUDA does not survive it.
- `multiprocessing` without a fork imports the user's script again, which then needs a `__main__` guard.
- Threads share PyTorch's generator, and compete for the interpreter with the thread that keeps a GPU busy.
"""

import atexit
import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import islice
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import IO, Any

from hcsoinn.utils.report.log import log

PROGRAM = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve(sys.argv[1].split(','))"
PATIENCE = 2.0  # seconds of the caller's own work before workers start; importing PyTorch costs each of them more
JOBS_AHEAD = 2  # for each worker
PIPE_BYTES = 1 << 20  # the most that Linux gives any user; its default takes 16 times as many reads


class Workers:
    """The caller does any job that no worker has begun by the time it is wanted, so it never waits for one to start."""

    def __init__(self, count: int, preload: tuple[str, ...]) -> None:
        """A worker imports the modules of `preload` before it takes a job."""
        self.count, self.preload = count, preload
        self.queue: SimpleQueue[tuple[Future, Callable[[], Any]]] = SimpleQueue()
        self.processes: dict[subprocess.Popen, Event] = {}  # each event is set when its process is ready, or dead
        self.ready: set[int] = set()  # the ids of the processes that take jobs
        self.own_seconds = 0.0
        self.closed = False
        self.lock = Lock()
        atexit.register(self.close)

    def start(self, wait: bool = False) -> None:
        """`results` calls this once the work has proved long enough to be worth it."""
        with self.lock:
            while len(self.processes) < self.count:
                self.processes[process := _start(self.preload)] = Event()
                Thread(target=self._feed, args=(process,), daemon=True).start()
        if wait:
            for settled in self.processes.values():
                settled.wait()

    def results[T](self, jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
        """What each job returns, in order. No job may return None. Passes may be nested, and left unfinished."""
        submitted = map(self._submit, jobs)
        ahead = deque(islice(submitted, JOBS_AHEAD * self.count))
        try:
            while ahead:
                ahead.extend(islice(submitted, 1))
                future, job = ahead.popleft()
                result = None if future.cancel() else future.result()
                yield self._do(job) if result is None else result  # a job that failed there raises its error here
        finally:
            for future, _ in ahead:
                future.cancel()

    def close(self) -> None:
        self.closed = True
        for process in self.processes:
            process.kill()
            process.wait()

    def _do[T](self, job: Callable[[], T]) -> T:
        began = time.perf_counter()
        result = job()
        self.own_seconds += time.perf_counter() - began
        if self.own_seconds > PATIENCE:
            self.start()
        return result

    def _submit[T](self, job: Callable[[], T]) -> tuple[Future, Callable[[], T]]:
        future: Future = Future()
        if self.ready:
            self.queue.put((future, job))
        return future, job

    def _feed(self, process: Any) -> None:
        """Hand one worker its jobs, for as long as it lives."""
        with suppress(EOFError, OSError, pickle.UnpicklingError), process:
            pickle.load(process.stdout)  # it has imported what it needs
            self.ready.add(process.pid)
            self.processes[process].set()
            while True:
                future, job = self.queue.get()
                if future.set_running_or_notify_cancel():
                    _exchange(process, job, future)
        self.ready.discard(process.pid)
        self.processes[process].set()
        if not self.closed:
            log.warning(f"A process that decodes images ended with status {process.returncode}. The run goes on.")


@cache
def shared_workers(count: int, preload: tuple[str, ...]) -> Workers:
    return Workers(count, preload)


def _start(preload: tuple[str, ...]) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-c", PROGRAM, ",".join(preload), *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pipesize=PIPE_BYTES,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        # In a group of its own, it does not get the terminal's Ctrl-C.
        process_group=0,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )


def _exchange(process: Any, job: Callable[[], Any], future: Future) -> None:
    """Whatever goes wrong, the future gets an answer, which is then None."""
    result = None
    try:
        with suppress(pickle.PicklingError, AttributeError, TypeError):  # such as a lambda, which the caller can run
            _send(pickle.dumps(job), process.stdin)  # as bytes, so that a job that does not load leaves the pipe whole
            result = pickle.load(process.stdout)
    finally:
        future.set_result(result)


def _send(value: Any, pipe: IO[bytes]) -> None:
    pickle.dump(value, pipe)
    pipe.flush()


def serve(preload: list[str]) -> None:
    """A worker's life. It ends when its pipes close, which they do however the program ends."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # nothing that is printed may land among the answers
    for module in preload:
        import_module(module)
    with suppress(EOFError, OSError, pickle.UnpicklingError):
        _send("ready", answers)
        while True:
            job, result = pickle.load(sys.stdin.buffer), None
            with suppress(Exception):  # the caller repeats the job, and so gets the error with its own traceback
                result = pickle.loads(job)()
            _send(result, answers)
    os._exit(0)  # an orderly exit would complain of the broken pipe
