"""Assigns launches to streams, and buffers to offsets in one arena."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .launches import Launch
from .program import Buffer, sort_topologically

STREAM_COUNT = 4
ALIGNMENT = 256
_COMPLETED_FRACTION = 0.75
"""A launch whose estimated end is within this fraction of the elapsed time is assumed to be complete."""


@dataclass(frozen=True)
class ScheduledLaunch:
    launch: Launch
    stream: int
    waits: tuple[int, ...]
    """Schedule indices of the launches on other streams that it waits for."""


def align_size(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def assign_streams(times: Mapping[Launch, float]) -> list[ScheduledLaunch]:
    """Reserve stream 0 for the critical path. Assign each other launch the side stream where it starts earliest."""
    by_step = {launch.step: launch for launch in times}
    deps = {by_step[step]: [by_step[other] for other in inputs] for step, inputs in sort_topologically(by_step).items()}
    earliest_start: dict[Launch, float] = {}
    for launch, inputs in deps.items():
        earliest_start[launch] = max((earliest_start[other] + times[other] for other in inputs), default=0.0)
    critical, pending = set(), list(deps)
    while pending:
        critical.add(last := max(pending, key=lambda other: earliest_start[other] + times[other]))
        pending = deps[last]

    critical_inputs = dict.fromkeys(other for launch in deps if launch in critical for other in deps[launch])
    schedule: list[ScheduledLaunch] = []
    indices: dict[Launch, int] = {}
    ends: dict[Launch, float] = {}
    tails: dict[int, Launch] = {}
    ancestors: dict[Launch, set[Launch]] = {}
    for launch in sorted(deps, key=earliest_start.__getitem__):
        inputs = deps[launch]
        ready = max((ends[other] for other in inputs), default=0.0)
        starts = {
            stream: max(ready, ends[tails[stream]]) if stream in tails else ready for stream in range(STREAM_COUNT)
        }
        choices = sorted((starts[stream], tails.get(stream) not in inputs, stream) for stream in range(1, STREAM_COUNT))
        stream = 0 if launch in critical else choices[0][2]
        implied = ancestors[tails[stream]] | {tails[stream]} if stream in tails else set()
        awaited = [other for other in inputs if other not in implied]
        if awaited and stream == 0:  # Any wait disables dependent launch, so also wait for later launches' inputs.
            completed = (
                other
                for other in critical_inputs
                if other in ends and ends[other] < _COMPLETED_FRACTION * starts[stream]
            )
            awaited += [other for other in completed if other not in implied and other not in awaited]
        ancestors[launch] = implied.union(awaited, *(ancestors[other] for other in awaited))
        indices[launch], ends[launch], tails[stream] = len(schedule), starts[stream] + times[launch], launch
        schedule.append(ScheduledLaunch(launch, stream, tuple(indices[other] for other in awaited)))
    return schedule


def _find_completed_launches(schedule: Sequence[ScheduledLaunch]) -> list[set[int]]:
    """Return, for each entry of `schedule`, the indices of the launches that are complete when it starts.

    Direct predecessors are excluded: with dependent launch, they may still be reading when it starts.
    """
    ancestors: list[set[int]] = []
    completed, last_index = [], dict[int, int]()
    for index, entry in enumerate(schedule):
        predecessors = {*entry.waits, *([last_index[entry.stream]] if entry.stream in last_index else [])}
        completed.append(set().union(*(ancestors[other] for other in predecessors)))
        ancestors.append(completed[-1] | predecessors)
        last_index[entry.stream] = index
    return completed


def assign_memory(schedule: Sequence[ScheduledLaunch], batch: int) -> tuple[dict[Buffer, int], int]:
    """Return each activation's offset and the arena size. Buffers overlap only if their lifetimes are disjoint."""
    completed = _find_completed_launches(schedule)
    users: dict[Buffer, set[int]] = {}
    writers: dict[Buffer, set[int]] = {}
    for index, entry in enumerate(schedule):
        for buffer in entry.launch.buffers:
            if buffer.data is None and not buffer.io_name:
                users.setdefault(buffer, set()).add(index)
        for buffer in entry.launch.step.writes:
            writers.setdefault(buffer, set()).add(index)

    def is_dead_before(first: Buffer, second: Buffer) -> bool:
        return all(users[first] <= completed[writer] for writer in writers[second])

    offsets: dict[Buffer, int] = {}
    for buffer in sorted(users, key=lambda buffer: -buffer.count_bytes(batch)):
        interfering_buffers = (
            other for other in offsets if not is_dead_before(other, buffer) and not is_dead_before(buffer, other)
        )
        offset = 0
        for other in sorted(interfering_buffers, key=offsets.__getitem__):
            if offset + buffer.count_bytes(batch) > offsets[other]:
                offset = max(offset, align_size(offsets[other] + other.count_bytes(batch)))
        offsets[buffer] = offset
    return offsets, max((offset + buffer.count_bytes(batch) for buffer, offset in offsets.items()), default=0)
