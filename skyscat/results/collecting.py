"""Stacking the results of many maps as they come: in memory or, if they are large, in their file."""

import dataclasses
import json
import os
from contextlib import ExitStack
from pathlib import Path

from skyscat.arrays import Json, PathLike
from skyscat.errors import about
from skyscat.io.netcdf import Writer
from skyscat.results.record import RESAMPLE_AXIS, RESAMPLES
from skyscat.results.result import Result
from skyscat.work import memory

BLOCK_BYTES = 2**27  # of results that are held before they are written
_COPIES = 3  # of results that are all held: as they come, stacked, and in a summary


class Collection(ExitStack):
    """The results of `count` maps, or fewer. Use it in a ``with`` block, which removes a failed draft.

    With an `output`, no more than two blocks of results are ever held.
    """

    def __init__(self, count: int, output: PathLike | None, *, overwrite: bool) -> None:
        super().__init__()
        self._count = count
        self._output = output
        self._overwrite = overwrite
        self._parts: list[Result] = []
        self._names: list[str] = []
        self._held = 0
        self._like: Result | None = None  # a result with the settings and the jackknife of all so far
        self._first_block: Result | None = None
        self._writer: Writer | None = None

    def add(self, part: Result, name: str, size: int) -> None:
        """Take one more result, of `size` bytes. The first shows whether all of them will fit."""
        if self._like is None:
            self._like = part
            self._check_fits(size * self._count)
        with about(f"{name}: is unlike the first file"):
            self._like._check_like(part)
        if self._output and self._held >= BLOCK_BYTES:
            self._write_block(self._output)
        self._parts.append(part)
        self._names.append(name)
        self._held += size

    def finish(self, inputs: Json) -> Result:
        """Complete the output, if there is one, with a record of the `inputs`.

        Gives a batch of all the results, or of the first block if there were several.
        """
        if self._output and self._writer:
            attributes = self._write_block(self._output)
            self._writer.finish(attributes | {"inputs": json.dumps(inputs)})
            assert self._first_block
            return dataclasses.replace(self._first_block, inputs=inputs)
        first = self._parts[0]
        whole = first if self._count == 1 else type(first).stack(self._parts, self._names)
        whole = dataclasses.replace(whole, inputs=inputs)
        if self._output:
            whole.save(self._output, overwrite=self._overwrite)
        return whole

    def _check_fits(self, size: int) -> None:
        job = f"keeping the results of {self._count} maps"
        if not self._output:
            memory.require(_COPIES * size, job, "write them to a file with `output=`")
        else:
            with about(self._output):
                memory.require_disk(size, Path(os.path.realpath(self._output)).parent, job)

    def _write_block(self, output: PathLike) -> Json:
        """Write the results that are held, and give the file's attributes so far."""
        assert self._like
        # Stacked behind `_like`, the block keeps only the settings that all maps so far share.
        stacked = type(self._like).stack([self._like, *self._parts], ["", *self._names])
        block = stacked[1:]
        self._like = type(stacked).stack([stacked[0]])[0]  # a copy, which lets the block go
        self._parts, self._names, self._held = [], [], 0
        contents, axis = block.contents(), block.batch_axes[0]
        if self._writer is None:
            growing = axis, RESAMPLE_AXIS
            self._writer = self.enter_context(Writer(output, overwrite=self._overwrite, growing=growing))
            self._writer.write(contents)
            self._first_block = block
        else:
            if block.resamples is not None:
                self._widen_jackknife(self._writer, len(block.resamples), len(block))
            self._writer.append(contents, axis, len(block))
        return dict(contents.attributes)

    @staticmethod
    def _widen_jackknife(writer: Writer, regions: int, rows_at_once: int) -> None:
        """Give the maps already written as many resamples as a later one has, as `Result.stack` would."""
        file = writer.file
        before = file.dimensions[RESAMPLE_AXIS].size
        if regions == before:
            return
        file.resize_dimension(RESAMPLE_AXIS, regions)
        for name in filter(lambda name: RESAMPLES in name, file.variables):
            estimates = file[name.replace(RESAMPLES, "")]
            for start in range(0, len(estimates), rows_at_once):
                rows = slice(start, min(start + rows_at_once, len(estimates)))
                for region in range(before, regions):
                    file[name][region, rows] = estimates[rows]
