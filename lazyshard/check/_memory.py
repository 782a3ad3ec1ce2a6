"""Peak host memory of a job's hungriest rank.

It is measured in a run of its own, in which malloc returns freed blocks at once. A rank is charged
its anonymous memory and an equal share of the job's shared memory (PSS), sampled each millisecond.
"""

import ctypes
import statistics

from lazyshard.check._job import Job

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
MB = 2**20


def free_at_once() -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 16384)
    libc.mallopt(M_TRIM_THRESHOLD, 0)
    libc.malloc_trim(0)


class _Meter:
    def __init__(self, job: Job, with_files: bool) -> None:
        self.job, self.with_files, self.shared = job, with_files, 0.0
        self.mapped: list[int] = []

    def read(self, file: str, *fields: str) -> list[list[int]]:
        rows = []
        for process in self.job.ranks:
            with open(f"/proc/{process.pid}/{file}") as lines:
                found = dict(line.split()[:2] for line in lines if line.startswith(fields))
            rows.append([1024 * int(found.get(field, 0)) for field in fields])
        return [list(column) for column in zip(*rows)]

    def usage(self) -> list[float]:
        private, mapped, files = self.read("status", "RssAnon:", "RssShmem:", "RssFile:")
        if mapped != self.mapped:  # PSS walks the page tables, so it is read only on a change.
            self.mapped, self.shared = (
                mapped,
                statistics.mean(self.read("smaps_rollup", "Pss_Shmem:")[0]),
            )
        return [own + self.shared + self.with_files * file for own, file in zip(private, files)]


def peak_of(job: Job, with_files: bool = False, timeout: float = 600) -> float:
    """The job yields at its baseline, once it is set up, and after what is to be measured."""
    job.advance(timeout)
    meter = _Meter(job, with_files)
    baseline = meter.usage()
    samples: list[list[float]] = []
    job.advance(timeout)
    job.advance(timeout, while_waiting=lambda: samples.append(meter.usage()))
    return max(now - base for sample in samples for now, base in zip(sample, baseline)) / MB
