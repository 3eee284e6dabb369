"""Write the sample maps: ``python data/make_samples.py [FOLDER]``."""

import sys
from pathlib import Path

import numpy as np

from skyscat.simulate.catalog import SkyClass, write_simulations
from skyscat.sphere import healpix

NSIDE = 32
SHALLOW, STEEP = SkyClass(slope=2.0, contrast=1.0), SkyClass(slope=3.0, contrast=1.0)

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
write_simulations(folder, [SHALLOW, STEEP], nside=NSIDE, count=4, seed=0, overwrite=True)

north, south = (kind.sky(NSIDE, seed=1, index=0) for kind in (SHALLOW, STEEP))
z = healpix.vectors(NSIDE, np.arange(healpix.count(NSIDE)))[:, 2]
joined = np.where(z > 0, north.values, south.values).astype(np.float32)
north.with_values(joined).save(folder / "observed.fits", overwrite=True)
