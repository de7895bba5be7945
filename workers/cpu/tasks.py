"""How threads share the tasks of a kernel, and go through a list of kernels together.

Each thread starts on its own consecutive share of the tasks, so that it streams through memory,
then takes what is left of the others'. Threads wait for tasks to be finished and never for each
other, so a thread that the system has put aside holds nobody up unless it has a task in hand.

Such a thread may enter a kernel long after the others have left it. So a kernel's number of tasks
must stay the same until the whole list has run, and all else may be read only within a task.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from llvmlite import ir
from numba import types

from warmfleet.core.arrays import Floats, Longs
from warmfleet.core.jit import compiled
from warmfleet.workers.cpu.machine import IS_X86
from warmfleet.workers.cpu.simd import I32, I64, Pointer, as_longs, at, call, instruction

_P = ParamSpec("_P")
_R = TypeVar("_R")

LINE = 8  # counters are a cache line apart
# A kernel knows its thread as a pointer to that thread's own memory, which starts with these int64
# words. Its scratch space follows.
_COUNTERS = 0  # the address of this kernel's counters: tasks finished, then taken from each share
_NUM_THREADS = 1
_OWNER = 2  # the thread from whose share this one is taking tasks
_NUM_EMPTY = 3  # shares that it has found empty
_NUM_TAKEN = 4  # tasks of this kernel that it has taken
_TASK = 5  # the one that it has in hand
HEADER_FLOATS = 2 * LINE
_SPINS_BEFORE_YIELD = 256
_TASK_ROWS = 8
_SUBROUTINE_OPTIONS = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}


def subroutine(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compiles a function that only kernels call."""
    return compiled(**_SUBROUTINE_OPTIONS)(function)


def inlined(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Compiles a subroutine that is copied into its callers, where a call would cost too much."""
    return compiled(forceinline=True, **_SUBROUTINE_OPTIONS)(function)


@instruction(types.int64, None, types.int64)
def _fetch_add(builder: Any, counter: Pointer, amount: Any) -> Any:
    """Adds to a counter atomically, and returns its value before."""
    return builder.atomic_rmw("add", counter.value, amount, "acq_rel")


@instruction(types.int64, None)
def _observe(builder: Any, counter: Pointer) -> Any:
    """Reads a counter, and sees all that was written before it was last raised."""
    return builder.load_atomic(counter.value, "acquire", 8)


@instruction(types.void, types.boolean)
def _relax(builder: Any, give_way: Any) -> None:
    """Pauses in a spin loop. With `give_way` it also lets another thread have the core."""
    with builder.if_then(give_way):
        call(builder, "sched_yield", I32)
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.CPointer(types.int64), types.int64)
def _longs_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, I64.as_pointer())


@instruction(types.int64, None)
def _address_of(builder: Any, pointer: Pointer) -> Any:
    return builder.ptrtoint(pointer.value, I64)


@instruction(types.int64, types.int64, types.int64, None)
def _call_kernel(builder: Any, address: Any, arguments: Any, thread: Pointer) -> Any:
    """Calls the compiled kernel at `address`, and returns its number of tasks."""
    signature = ir.FunctionType(I64, [I64, thread.value.type])
    return builder.call(
        builder.inttoptr(address, signature.as_pointer()), [arguments, thread.value]
    )


@subroutine
def scratch_of(thread: Floats) -> Floats:
    """Returns the thread's scratch space, which holds whatever was last left there."""
    scratch: Floats = at(thread, HEADER_FLOATS)
    return scratch


@subroutine
def num_threads_of(thread: Floats) -> int:
    """Returns how many threads share the kernel's tasks."""
    num_threads: int = as_longs(thread)[_NUM_THREADS]
    return num_threads


@subroutine
def task_of(thread: Floats) -> int:
    """Returns the number of the task that the thread took last."""
    task: int = as_longs(thread)[_TASK]
    return task


@subroutine
def take_task(thread: Floats, num_tasks: int) -> bool:
    """Takes a task that no other thread has, if one is left. `task_of` then tells which."""
    state = as_longs(thread)
    counters = _longs_at(state[_COUNTERS])
    num_threads = state[_NUM_THREADS]
    while num_tasks > 0 and state[_NUM_EMPTY] < num_threads:
        owner = state[_OWNER]
        start = (num_tasks * owner + num_threads - 1) // num_threads
        stop = (num_tasks * (owner + 1) + num_threads - 1) // num_threads
        if start < stop:
            state[_TASK] = start + _fetch_add(at(counters, (1 + owner) * LINE), 1)
            if state[_TASK] < stop:
                state[_NUM_TAKEN] += 1
                return True
        state[_OWNER] = (owner + 1) % num_threads
        state[_NUM_EMPTY] += 1
    return False


@subroutine
def num_row_tasks(num_rows: int) -> int:
    """Returns the number of tasks of a kernel that takes a few rows at a time."""
    return (num_rows + _TASK_ROWS - 1) // _TASK_ROWS


@subroutine
def rows_of_task(thread: Floats, num_rows: int) -> range:
    """Returns the rows of the thread's task, in such a kernel."""
    first = task_of(thread) * _TASK_ROWS
    return range(first, min(first + _TASK_ROWS, num_rows))


class Schedule(NamedTuple):
    """Lists the kernels that the threads go through, with the memory that they share."""

    calls: Longs  # [calls, 2]: the addresses of a kernel and of its arguments
    num_calls: int
    counters: Longs  # zeros: a line for arrivals, then [calls, 1 + threads] lines
    memory: Floats  # [threads, memory_stride]
    memory_stride: int
    num_threads: int


def work(schedules: list[Schedule]) -> int:
    """Runs one thread through every kernel of the schedule."""
    schedule = schedules[0]
    number = _fetch_add(schedule.counters, 1)  # Threads are numbered as they arrive.
    thread = at(schedule.memory, number * schedule.memory_stride)
    state = as_longs(thread)
    state[_NUM_THREADS] = schedule.num_threads
    for index in range(schedule.num_calls):
        finished = at(schedule.counters, (1 + index * (1 + schedule.num_threads)) * LINE)
        state[_COUNTERS] = _address_of(finished)
        state[_OWNER] = number
        state[_NUM_EMPTY] = 0
        state[_NUM_TAKEN] = 0
        num_tasks = _call_kernel(schedule.calls[2 * index], schedule.calls[2 * index + 1], thread)
        if state[_NUM_TAKEN]:
            _fetch_add(finished, state[_NUM_TAKEN])
        # The next kernel reads what this one writes, so wait for the others' tasks.
        spins = 0
        while _observe(finished) < num_tasks:
            spins += 1
            _relax(spins > _SPINS_BEFORE_YIELD)
    return 0
