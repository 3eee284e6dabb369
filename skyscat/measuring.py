"""The scattering covariances of a list of files."""

import dataclasses
import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from skyscat import parallel
from skyscat import pixels as healpix
from skyscat._typing import Array, PathLike
from skyscat.covariance.coefficients import DIAGNOSTICS, Coefficients
from skyscat.covariance.scatcov import ScatCov
from skyscat.covariance.settings import Settings
from skyscat.errors import InputError, about, check_count
from skyscat.io.fields import read_field
from skyscat.io.missing import as_weights
from skyscat.io.netcdf import with_inputs, write_dataset
from skyscat.io.qualifiers import qualified
from skyscat.observing import MapFile, Masking, Treatment, combined, content_of, sky_of
from skyscat.transforms import transformed
from skyscat.work import Result, Runner, digest

MOST_COEFFICIENTS = 2**31


@dataclass(frozen=True)
class Measurement:
    """What to compute for each file. `other` is a second field, for cross statistics."""

    descriptor: ScatCov
    masking: Masking
    treatment: Treatment
    other: MapFile | None = None
    cells: int | None = None
    jackknife: bool = False
    normalize: bool = False
    iso: bool = False
    harmonics: int | None = None

    def __post_init__(self) -> None:
        orientations = self.descriptor.settings(cells=self.cells).orientations
        if self.harmonics is not None:
            check_count(f"harmonics, for {orientations} orientations,", self.harmonics, 0, orientations // 2)
        spherical = self.masking.galactic_cut is not None or self.masking.discs or self.treatment.nside
        if spherical and self.descriptor.geometry != "healpix":
            raise InputError("a Galactic cut, discs and an nside need a HEALPix map")
        if self.iso and self.harmonics is not None:
            raise InputError("choose one compression: the isotropic mean or harmonics")

    @functools.cached_property
    def key(self) -> str:
        """A digest of the settings and of the files that they name."""
        simple = self.treatment, self.cells, self.jackknife, self.normalize, self.iso, self.harmonics
        return digest(
            self.descriptor.get_params(), self.masking.key, self.other and content_of(self.other), *simple
        )

    def record(self) -> dict[str, Any]:
        """Describe what was done to each file before it was measured, as results keep it."""
        treatment = {"nside": self.treatment.nside, "transform": self.treatment.transform}
        return {"cross": self.other and self.other.record(), **self.masking.record(), **treatment}

    def check_size(self, shape: tuple[int, ...], count: int) -> None:
        """Refuse, before any is read, `count` fields of a shape that cannot be measured or kept."""
        from skyscat.covariance.jobs import count_scales

        settings = dataclasses.replace(self.descriptor.settings(cells=self.cells), shape=shape)
        scales, sides = count_scales(settings, self.descriptor.scales), 2 if self.other else 1
        angles, pairs, triples = settings.orientations, math.comb(scales + 1, 2), math.comb(scales + 2, 3)
        each = 2 + 2 * scales * angles + sides * pairs * angles**2 + triples * angles**3
        each //= angles if self.iso else 1
        if (total := count * each * (healpix.count(self.cells) if self.cells else 1)) > MOST_COEFFICIENTS:
            advice = "use fewer maps, cells, scales or orientations"
            raise InputError(f"{total} coefficients are above the limit of {MOST_COEFFICIENTS}; {advice}")

    def __call__(self, file: MapFile) -> tuple[Coefficients, dict[str, Any]]:
        """Measure one file, and give its record too."""
        fields, mask = self.prepared(file)
        with about(file):
            c = self.descriptor(*fields, mask=mask, cells=self.cells, jackknife=self.jackknife)
        record, origin = file.record(), getattr(fields[0], "origin", None)
        if origin and origin.column:
            record |= {"column": origin.column, "passed_over": origin.passed_over}
        c = c.normalized() if self.normalize else c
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
        weights, fields = self._flat_weights, []
        for file in files:
            with about(file):
                values = read_field(file.path, field=file.field, hdu=file.hdu, axes=self._axes)
                if weights is not None and weights.shape != values.shape:
                    raise InputError(f"has the shape {values.shape} and the mask has {weights.shape}")
                if weights is not None:
                    values[weights == 0] = np.nan
                fields.append(transformed(values, self.treatment.transform))
        return fields, weights

    @property
    def _axes(self) -> int:
        return 2 if self.descriptor.geometry == "2d" else 1

    @functools.cached_property
    def _flat_weights(self) -> Array | None:
        masks: list[Array] = []
        for part in self.masking.parts:
            assert isinstance(part, MapFile)
            name = qualified(part.path)
            with about(name.path):
                masks.append(as_weights(read_field(name.path, field=name.field, axes=self._axes)))
                if masks[-1].shape != masks[0].shape:
                    raise InputError("the masks have different shapes")
        return combined(*masks)


@dataclass
class _Task:
    measurement: Measurement
    file: MapFile

    def key(self) -> str:
        return digest("coefficients", self.measurement.key, content_of(self.file), str(self.file))

    def __call__(self) -> Result:
        c, record = self.measurement(self.file)
        labels = [dataclasses.asdict(c.settings), c.compression, c.normalization]
        result = {"labels": np.array(json.dumps(labels)), "record": np.array(json.dumps(record))}
        for prefix, part in (("value.", c), ("resample.", c.resamples)):
            if part is not None:
                result |= {prefix + name: getattr(part, name) for name in (*c.statistics, *DIAGNOSTICS)}
        return result


def _restored(result: Result) -> Coefficients:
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

    coefficients: Coefficients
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
            part.settings.check_comparable(parts[0].settings)
    records = [json.loads(result["record"].item()) for result in results.values()]
    inputs = {"maps": records, **measurement.record(), "skipped": list(runner.skipped.values())}
    return Measured(parts[0] if len(files) == 1 else Coefficients.stack(parts, names), inputs)
