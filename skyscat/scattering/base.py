"""The data vector and the notebook table, for one field and for several channels alike."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from skyscat.arrays import Array
from skyscat.maps.pairs import Pair
from skyscat.results.result import Result, pair_label
from skyscat.scattering import vector as vectors
from skyscat.scattering.settings import Settings
from skyscat.scattering.vector import Orders, Scales, Scattering


class Covariances(Result):
    """What the coefficients of one field, and those of several channels, do alike."""

    if TYPE_CHECKING:

        @property
        def settings(self) -> Settings:
            """What was measured."""

        def by_pair(self) -> Mapping[Pair, Scattering]:  # type: ignore[override]
            """Give the coefficients of each pair of channels."""

    @property
    def wavelengths(self) -> Array:
        """The size of each scale: in degrees on the sphere, otherwise in pixels or samples."""
        return self.settings.wavelengths

    @property
    def multipoles(self) -> Array:
        """``[j]``: the multipole at which each scale's `window` peaks."""
        return self.settings.multipoles

    def vector(self, *, orders: Orders = None, scales: Scales = None) -> Array:
        """Give the data vector: real, finite, and with no entry that is constant or repeats another.

        It leaves out S0, and what any map of the batch lacks. So it depends on the mask, and lines
        up between results with the same one. Compress or normalise first, for a shorter vector.

        Parameters
        ----------
        orders
            Which of S1 to S4 to keep, such as ``(2, 3)``. Default: all.
        scales
            The first and the last scale that an entry may use. Default: all.

        Returns
        -------
        Array
            ``[*batch, n]``. Cells, channels and pairs follow each other along its last axis.

        Examples
        --------
        >>> c = skyscat.ScatCov(scales=3)(skyscat.simulate.lognormal_sky(16, seed=0)).iso_mean()
        >>> c.vector(orders=(1, 2), scales=(1, 2)).shape, c.vector_names(orders=2)
        ((4,), ['S2[j=0]', 'S2[j=1]', 'S2[j=2]'])

        """
        return vectors.vector(self.by_pair(), orders, scales)

    def vector_names(self, *, orders: Orders = None, scales: Scales = None) -> list[str]:
        """Name the entries of `vector`, for the same `orders` and `scales`."""
        return vectors.vector_names(self.by_pair(), orders, scales)

    def covariance(self, *, orders: Orders = None, scales: Scales = None) -> Array:
        """Give the covariance of `vector` between the maps of a batch, or each map's own from its jackknife.

        Parameters
        ----------
        orders, scales
            As for `vector`. A jackknife that is given neither covers every entry of `flatten`.

        Returns
        -------
        Array
            ``[..., n, n]``. Without a jackknife, the first batch axis is the one that is used up.

        Examples
        --------
        >>> noise = np.random.default_rng(0).normal(size=(20, 768))
        >>> skyscat.ScatCov(nest=True, scales=2)(noise).iso_mean().covariance(orders=(1, 2)).shape
        (4, 4)

        """
        if self.resamples is not None and orders is None and scales is None:
            return vectors.products(self.resamples.flatten() - self.flatten())
        return vectors.covariance(self.by_pair(), orders, scales)

    def _html_table(self) -> str:
        """Give a row for each scale, with its means over all other axes."""
        import pandas as pd

        columns = {"multipole": self.multipoles} if self.settings.nside else {}
        columns[f"wavelength ({self.settings.scale_unit})"] = self.wavelengths
        for pair, part in self.numpy().by_pair().items():
            means = part.iso_mean().arrays
            for name in ("S1", "S2", "sky_fraction"):
                rows = np.ma.masked_invalid(means[name].reshape(-1, self.settings.scales))
                columns[f"{pair_label(pair)} {name}".strip()] = rows.mean(axis=0).filled(np.nan)
        table = pd.DataFrame(columns).rename_axis(columns="j")
        return table.to_html(float_format="{:.4g}".format, na_rep="")
