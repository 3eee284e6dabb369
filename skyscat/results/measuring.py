"""Measuring every map of a survey on a `Runner`, which keeps each result and shares the work."""

import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from skyscat.arrays import Arrays, Json, PathLike
from skyscat.errors import about
from skyscat.maps.fields import CROSS, Field
from skyscat.pipeline import Observation, Survey
from skyscat.results.collecting import Collection
from skyscat.results.result import Result
from skyscat.work import Runner, ranks
from skyscat.work.digests import digest
from skyscat.work.mpi import job_ranks
from skyscat.work.threads import use_own_cores


class Measurement(NamedTuple):
    """What is computed of each field, and a digest of all that it depends on.

    With `in_parts`, the field may be one rank's part of a sky. If `crossed`, its channels are those of
    `CROSS`: a map, and the second field that every map is crossed with.
    """

    compute: Callable[[Field], Result]
    key: str
    in_parts: bool = False
    crossed: bool = False


@dataclass
class _Task:
    observation: Observation
    measurement: Measurement
    is_only: bool

    def key(self) -> str:
        return digest("result", self.measurement.key, self.observation.key(), self.observation.name)

    def __call__(self) -> Arrays:
        if ranks.is_assisting():  # the record, and the result, are its leader's
            self._measured()
            return {}
        # The record needs each file's digest, which takes 38 ms at nside 1024 and has no use for more cores.
        # Of several maps, the runner has asked for it already.
        with ThreadPoolExecutor(1, initializer=use_own_cores) as thread:
            if self.is_only:
                thread.submit(self.observation.key)  # whoever asks for a digest next meets any error
            result = self._measured()
        return dataclasses.replace(result, inputs=self.observation.record()).to_arrays()

    def _measured(self) -> Result:
        field = self.observation.observed(in_parts=self.measurement.in_parts)
        with about(self.observation.name):
            return self.measurement.compute(field)


def measure(
    survey: Survey,
    measurement: Measurement,
    runner: Runner,
    output: PathLike | None = None,
    *,
    overwrite: bool = False,
) -> Result | None:
    """Measure every map, shared among ranks. Only rank 0 gets the result, which records its inputs.

    Several maps make a batch, named by their files. It is saved to `output`, if there is one. A
    large batch is then written as it comes, and only its first maps are returned.
    """
    world = job_ranks()
    with world.together():
        survey = survey.settled_by_first(runner.skip_bad)
    records: list[Json] = []
    fill = survey.fill
    with Collection(len(survey), output, overwrite=overwrite) as collection:

        def take(index: int, arrays: Arrays) -> None:
            nonlocal fill
            part = Result.from_arrays(arrays)
            records.append(part.inputs or {})
            with about(survey.name(index)):
                fill = fill.knowing(records[-1].get("fill", ()))
            collection.add(part, survey.name(index), sum(array.nbytes for array in arrays.values()))

        runner.stream(
            world, len(survey), lambda index: _Task(survey[index], measurement, len(survey) == 1), take
        )
        if world.rank:
            return None
        inputs: Json = {"maps": records, "cross": None}
        if measurement.crossed:
            maps, others = ([record["channels"][name] for record in records] for name in CROSS)
            inputs = {"maps": maps, "cross": others[0]}
        for masking in survey.shared:
            inputs |= masking.record()
        inputs |= {"nside": survey.treatment.nside, "transform": survey.treatment.transform}
        inputs |= {
            "missing": fill.missing,
            "keep_zeros": fill.keep_zeros,
            "skipped": list(runner.skipped.values()),
        }
        return collection.finish(inputs)
