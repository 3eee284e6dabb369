"""Threaded, vectorised Numba kernels that apply stencils and accumulate products.

The kernels know no geometry. They see a field as *rows* of 16 *lanes*: the pixels of one row
share their stencil weights, so each multiply-add serves 16 pixels. `tables` defines the layout.
"""
