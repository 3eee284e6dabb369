"""The data vector, the plot and the notebook table, for one field and for several channels alike."""

import functools
import html
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from skyscat.arrays import Array, PathLike
from skyscat.results.result import Result
from skyscat.scattering import vector as vectors
from skyscat.scattering.settings import Settings
from skyscat.scattering.vector import Orders, Scales

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Covariances(Result):
    """What the coefficients of one field, and those of several channels, do alike."""

    if TYPE_CHECKING:

        @property
        def settings(self) -> Settings:
            """What was measured."""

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
        return vectors.vector(self._parts(), orders, scales)

    def vector_names(self, *, orders: Orders = None, scales: Scales = None) -> list[str]:
        """Name the entries of `vector`, for the same `orders` and `scales`."""
        return vectors.vector_names(self._parts(), orders, scales)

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
        return vectors.covariance(self._parts(), orders, scales)

    def plot(
        self,
        path: PathLike | None = None,
        *,
        label: str = "",
        others: Mapping[str, Self] | None = None,
        band: Self | Mapping[str, Self] | None = None,
        overwrite: bool = False,
    ) -> "Figure":
        """Draw the power, the sparsity, S3, S4 and any correlation against scale, with their errors.

        Parameters
        ----------
        path
            Where to save the figure. Without one, pyplot can show it.
        label
            The name of this result in the legend.
        others
            More results to draw over it, by label. They may differ in nside and unit.
        band
            The coefficients of a batch of simulations, whose central 68% and 95% are shaded; or a
            dict of such batches, by the label of the result that each goes with.
        overwrite
            Replace an existing file.

        Returns
        -------
        Figure
            Scales and panels that have nothing to show are left out.

        """
        from skyscat.report import coefficients, curves, figures

        results, bands = (
            {
                f"{name} {own}".strip(): part
                for name, result in labelled.items()
                for own, part in result.numpy()._parts().items()
            }
            for labelled in curves.overlaid(self, label, others, band)  # type: ignore[type-var]
        )
        draw = functools.partial(coefficients.plot_coefficients, results=results, bands=bands)
        return figures.deliver(draw, path, overwrite=overwrite)

    def _repr_html_(self) -> str:
        """Give a notebook the heading, and a row for each scale with its means over all other axes."""
        import pandas as pd

        columns = {"multipole": self.multipoles} if self.settings.nside else {}
        columns[f"wavelength ({self.settings.scale_unit})"] = self.wavelengths
        for label, part in self.numpy()._parts().items():
            means = part.iso_mean().arrays
            for name in ("S1", "S2", "sky_fraction"):
                rows = np.ma.masked_invalid(means[name].reshape(-1, self.settings.scales))
                columns[f"{label} {name}".strip()] = rows.mean(axis=0).filled(np.nan)
        table = (
            pd.DataFrame(columns).rename_axis(columns="j").to_html(float_format="{:.4g}".format, na_rep="")
        )
        return f"<pre>{html.escape(repr(self))}</pre>{table}"

    @abstractmethod
    def _parts(self) -> Mapping[str, Any]:
        """Give the `Coefficients` of each channel and of each pair, by a label such as "T" or "T x E"."""
