"""What Numba lacks for these kernels: pointers, vectors, 8- and 16-bit floats, register tiles and atomics."""
