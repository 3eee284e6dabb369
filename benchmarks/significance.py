"""Time a Gaussian test of a masked nside-256 map with 200 draws."""

import time

import skyscat

sky = skyscat.simulate.lognormal_sky(256, slope=2, seed=0)
mask = skyscat.galactic_cut(sky, 20)
skyscat.ScatCov().features(sky, mask=mask)  # so that no kernel is left to compile
start = time.perf_counter()
verdict = skyscat.null_test(sky, mask=mask)
print(f"null_test at nside 256, {verdict.count} draws: {time.perf_counter() - start:.1f} s")
