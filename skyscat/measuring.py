"""The scattering covariances, or the statistics of another descriptor, of a list of files."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat import healpix, parallel
from skyscat.arrays import PathLike
from skyscat.baselines.statistics import Statistics
from skyscat.covariance.coefficients import DIAGNOSTICS, Coefficients
from skyscat.covariance.scatcov import ScatCov
from skyscat.covariance.settings import Settings
from skyscat.descriptors import descriptor_name
from skyscat.errors import InputError, about, check_count
from skyscat.io.netcdf import with_inputs, write_dataset
from skyscat.observing import MapFile, Masking, Treatment, content_of, field_of, sky_of
from skyscat.work import Result, Runner, digest

MOST_COEFFICIENTS = 2**31


@dataclass(frozen=True)
class Measurement:
    """What to compute for each file. `other` is a second field, for cross statistics."""

    descriptor: Any
    masking: Masking
    treatment: Treatment
    other: MapFile | None = None
    cells: int | None = None
    jackknife: bool = False
    normalize: bool = False
    iso: bool = False
    harmonics: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.descriptor, ScatCov):
            self._check_baseline()
        else:
            orientations = self.descriptor.settings(cells=self.cells).orientations
            if self.harmonics is not None:
                check_count(
                    f"harmonics, for {orientations} orientations,", self.harmonics, 0, orientations // 2
                )
        spherical = self.masking.galactic_cut is not None or self.masking.discs or self.treatment.nside
        if spherical and self.descriptor.geometry != "healpix":
            raise InputError("a Galactic cut, discs and an nside need a HEALPix map")
        if self.iso and self.harmonics is not None:
            raise InputError("choose one compression: the isotropic mean or harmonics")

    def _check_baseline(self) -> None:
        asked = {
            "--cross": self.other,
            "--cells": self.cells is not None,
            "--errors": self.jackknife,
            "--iso": self.iso,
            "--harmonics": self.harmonics is not None,
            "--normalize": self.normalize and not hasattr(self.descriptor.result, "normalized"),
        }
        if option := next(filter(asked.get, asked), None):
            raise InputError(f"{option} does not apply to {descriptor_name(self.descriptor)}")

    @functools.cached_property
    def key(self) -> str:
        """A digest of the settings and of the files that they name."""
        simple = self.treatment, self.cells, self.jackknife, self.normalize, self.iso, self.harmonics
        return digest(
            descriptor_name(self.descriptor),
            self.descriptor.get_params(),
            self.masking.key,
            self.other and content_of(self.other),
            *simple,
        )

    def record(self) -> dict[str, Any]:
        """Describe what was done to each file before it was measured, as results keep it."""
        treatment = {"nside": self.treatment.nside, "transform": self.treatment.transform}
        return {"cross": self.other and self.other.record(), **self.masking.record(), **treatment}

    def check_size(self, shape: tuple[int, ...], count: int) -> None:
        """Refuse, before any is read, `count` fields of a shape that cannot be measured or kept."""
        from skyscat.covariance.jobs import count_scales

        if not isinstance(self.descriptor, ScatCov):
            self.descriptor.settings(shape)
            return
        settings = dataclasses.replace(self.descriptor.settings(cells=self.cells), shape=shape)
        scales, sides = count_scales(settings, self.descriptor.scales), 2 if self.other else 1
        angles, pairs, triples = settings.orientations, math.comb(scales + 1, 2), math.comb(scales + 2, 3)
        each = 2 + 2 * scales * angles + sides * pairs * angles**2 + triples * angles**3
        each //= angles if self.iso else 1
        if (total := count * each * (healpix.count(self.cells) if self.cells else 1)) > MOST_COEFFICIENTS:
            advice = "use fewer maps, cells, scales or orientations"
            raise InputError(f"{total} coefficients are above the limit of {MOST_COEFFICIENTS}; {advice}")

    def __call__(self, file: MapFile) -> tuple[Coefficients | Statistics, dict[str, Any]]:
        """Measure one file, and give its record too."""
        fields, mask = self.prepared(file)
        own = (
            {"cells": self.cells, "jackknife": self.jackknife} if isinstance(self.descriptor, ScatCov) else {}
        )
        with about(file):
            c = self.descriptor(*fields, mask=mask, **own)
            c = c.normalized() if self.normalize else c
        record, origin = file.record(), getattr(fields[0], "origin", None)
        if origin and origin.column:
            record |= {"column": origin.column, "passed_over": origin.passed_over}
        if self.harmonics is not None:
            return c.fft_ang(self.harmonics), record
        return c.iso_mean() if self.iso else c, record

    def prepared(self, file: MapFile) -> tuple[list[Any], Any]:
        """Read and treat one file, and the other if there is one. Gives the fields and their mask."""
        prepare = self._sphere if self.descriptor.geometry == "healpix" else self._flat
        with about(file):
            return prepare([file] if self.other is None else [file, self.other])

    def _sphere(self, files: list[MapFile]) -> tuple[list[Any], Any]:
        skies, weights = [], []
        for file in files:
            with about(file):
                sky = sky_of(file)
                sky, own = self.treatment.apply(sky, self.masking.weights(sky))
            skies.append(sky)
            weights += [] if own is None else [own]
        first, last = skies[0], skies[-1]
        if first.nside != last.nside:
            advice = "choose one with --nside"
            raise InputError(f"has nside {first.nside} and {files[-1]} has {last.nside}; {advice}")
        if bool(first.frame) != bool(last.frame):
            advice = f"give --frame {first.frame or last.frame} if they share it"
            raise InputError(f"only one of it and {files[-1]} states a frame; {advice}")
        return skies, first.with_values(functools.reduce(np.minimum, weights)) if weights else None

    def _flat(self, files: list[MapFile]) -> tuple[list[Any], Any]:
        fields, weights = [], None
        for file in files:
            with about(file):
                field = field_of(file, self.descriptor.geometry)
                field, weights = self.treatment.apply_to(field, self.masking.weights(field))
            fields.append(field)
        return fields, weights


@dataclass
class _Task:
    measurement: Measurement
    file: MapFile

    def key(self) -> str:
        return digest("coefficients", self.measurement.key, content_of(self.file), str(self.file))

    def __call__(self) -> Result:
        c, record = self.measurement(self.file)
        if isinstance(c, Statistics):
            return c.to_arrays() | {"record": np.array(json.dumps(record))}
        labels = [dataclasses.asdict(c.settings), c.compression, c.normalization]
        result = {"labels": np.array(json.dumps(labels)), "record": np.array(json.dumps(record))}
        for prefix, part in (("value.", c), ("resample.", c.resamples)):
            if part is not None:
                result |= {prefix + name: getattr(part, name) for name in (*c.statistics, *DIAGNOSTICS)}
        return result


def _restored(result: Result) -> Any:
    if "labels" not in result:
        return Statistics.from_arrays(result)
    settings, compression, normalization = json.loads(result["labels"].item())
    labels: dict[str, Any] = {
        "settings": Settings(**settings | {"shape": tuple(settings["shape"])}),
        "compression": tuple(compression) if isinstance(compression, list) else compression,
        "normalization": normalization,
    }

    def arrays(prefix: str) -> dict[str, Any]:
        found = {key.removeprefix(prefix): array for key, array in result.items() if key.startswith(prefix)}
        return {"S3P": None} | found

    resamples = Coefficients(**arrays("resample."), **labels) if "resample.S0" in result else None
    return Coefficients(**arrays("value."), **labels, resamples=resamples)


class Measured(NamedTuple):
    """Coefficients, as a named batch if there were several files, and the record of their inputs."""

    coefficients: Coefficients | Statistics
    inputs: dict[str, Any]

    def save(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write both to one netCDF file."""
        write_dataset(path, with_inputs(self.coefficients.to_xarray(), self.inputs), overwrite=overwrite)


def measure_files(files: Sequence[MapFile], measurement: Measurement, runner: Runner) -> Measured | None:
    """Measure files, shared among ranks. Only rank 0 gets the result."""

    def task(index: int) -> _Task:
        return _Task(measurement, files[index])

    results = runner.gather(parallel.world(), len(files), task, everywhere=False)
    if not results:
        return None
    parts, names = [_restored(result) for result in results.values()], [str(files[i]) for i in results]
    for name, part in zip(names, parts, strict=True):
        with about(f"{name}: is unlike the first file"):
            if isinstance(part, Statistics):
                part.check_settings(parts[0].settings, ignoring=("shape",))
            else:
                part.settings.check_comparable(parts[0].settings)
    records = [json.loads(result["record"].item()) for result in results.values()]
    inputs = {"maps": records, **measurement.record(), "skipped": list(runner.skipped.values())}
    return Measured(parts[0] if len(files) == 1 else type(parts[0]).stack(parts, names), inputs)
