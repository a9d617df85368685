cimport cython

@cython.locals(bits=cython.uint)
cdef object _shift(const unsigned short[::1] narrow, unsigned int[::1] wide)
