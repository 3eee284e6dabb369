"""Reading a gzipped FITS file in one pass."""

import gzip
import io


class Unpacked(gzip.GzipFile):
    """A gzip stream that seeks only when it is next read.

    astropy seeks past an HDU's data as soon as it has read the header. On a plain gzip stream that
    unpacks a whole map just to learn its nside, and again to read it.
    """

    _wanted = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Note where the next read starts."""
        self._wanted = offset if whence == io.SEEK_SET else super().seek(self._wanted + offset)
        return self._wanted

    def tell(self) -> int:
        """Give where the next read starts."""
        return self._wanted

    def read(self, size: int | None = -1) -> bytes:
        """Read from the position last sought."""
        super().seek(self._wanted)
        content = super().read(size)
        self._wanted += len(content)
        return content

    def verify(self) -> None:
        """Go on to the end, where gzip keeps its checksum, and raise if that is wrong."""
        super().seek(0, io.SEEK_END)
