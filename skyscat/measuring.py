"""The scattering covariances of a list of files."""

import dataclasses
import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from skyscat import parallel
from skyscat._typing import Array
from skyscat.covariance.coefficients import DIAGNOSTICS, Coefficients
from skyscat.covariance.scatcov import ScatCov
from skyscat.covariance.settings import Settings
from skyscat.errors import InputError, about
from skyscat.io.fields import read_field
from skyscat.masks import as_weights
from skyscat.observing import MapFile, Masking, Treatment, combined, content_of, sky_of
from skyscat.transforms import transformed
from skyscat.work import Result, Runner, digest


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
        self.descriptor.settings(cells=self.cells)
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

    def __call__(self, file: MapFile) -> Coefficients:
        """Measure one file."""
        prepare = self._sphere if self.descriptor.geometry == "healpix" else self._flat
        with about(file):
            fields, mask = prepare([file] if self.other is None else [file, self.other])
            c = self.descriptor(*fields, mask=mask, cells=self.cells, jackknife=self.jackknife)
        c = c.normalized() if self.normalize else c
        return c.iso_mean() if self.iso else c if self.harmonics is None else c.fft_ang(self.harmonics)

    def _sphere(self, files: list[MapFile]) -> tuple[list[Any], Any]:
        treated = []
        for file in files:
            with about(file):
                sky = sky_of(file)
                treated.append(self.treatment.apply(sky, self.masking.weights(sky)))
        skies, weights = [sky for sky, _ in treated], [w for _, w in treated if w is not None]
        if skies[0].nside != skies[-1].nside:
            raise InputError(
                f"has nside {skies[0].nside} and {files[-1]} has {skies[-1].nside}; choose one with --nside"
            )
        return skies, skies[0].with_values(functools.reduce(np.minimum, weights)) if weights else None

    def _flat(self, files: list[MapFile]) -> tuple[list[Any], Any]:
        weights, fields = self._flat_weights, []
        for file in files:
            with about(file):
                values = read_field(file.path, field=file.field, hdu=file.hdu)
                if values.ndim != int(self.descriptor.geometry[0]) or (
                    weights is not None and weights.shape != values.shape
                ):
                    raise InputError(
                        f"the shape {values.shape} is not that of the other files, or of the mask"
                    )
                fields.append(
                    transformed(
                        values if weights is None else np.where(weights > 0, values, np.nan),
                        self.treatment.transform,
                    )
                )
        return fields, weights

    @functools.cached_property
    def _flat_weights(self) -> Array | None:
        masks: list[Array] = []
        for part in self.masking.parts:
            with about(part):
                masks.append(as_weights(read_field(str(part))))
                if masks[-1].shape != masks[0].shape:
                    raise InputError("the masks have different shapes")
        return combined(*masks)


@dataclass
class _Task:
    measurement: Measurement
    file: MapFile

    def key(self) -> str:
        return digest("coefficients", self.measurement.key, content_of(self.file))

    def __call__(self) -> Result:
        c = self.measurement(self.file)
        result = {
            "labels": np.array(json.dumps([dataclasses.asdict(c.settings), c.compression, c.normalization]))
        }
        for prefix, part in (("value.", c), ("resample.", c.resamples)):
            result |= {
                prefix + name: getattr(part, name)
                for name in (*c.statistics, *DIAGNOSTICS)
                if part is not None
            }
        return result


def _restored(result: Result) -> Coefficients:
    settings, compression, normalization = json.loads(result["labels"].item())
    labels: dict[str, Any] = {
        "settings": Settings(**settings | {"shape": tuple(settings["shape"])}),
        "compression": tuple(compression) if isinstance(compression, list) else compression,
        "normalization": normalization,
    }

    def part(prefix: str, resamples: Coefficients | None) -> Coefficients | None:
        arrays: dict[str, Any] = {
            key.removeprefix(prefix): a for key, a in result.items() if key.startswith(prefix)
        }
        return (
            Coefficients(S3P=arrays.pop("S3P", None), **arrays, **labels, resamples=resamples)
            if arrays
            else None
        )

    return part("value.", part("resample.", None))  # type: ignore[return-value]


def measure_files(files: Sequence[MapFile], measurement: Measurement, runner: Runner) -> Coefficients | None:
    """Measure files, shared among ranks. Rank 0 gets the result: a named batch, for several files."""
    results = runner.gather(
        parallel.world(), len(files), lambda index: _Task(measurement, files[index]), everywhere=False
    )
    parts = {index: _restored(result) for index, result in results.items()}
    if not parts:
        return None
    first = next(iter(parts.values()))
    for index, part in parts.items():
        with about(f"{files[index]}: is unlike the first file"):
            part.settings.check_comparable(first.settings)
    return (
        first if len(files) == 1 else Coefficients.stack(list(parts.values()), [str(files[i]) for i in parts])
    )
