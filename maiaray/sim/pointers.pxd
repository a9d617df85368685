# The few loops and hints that need pointers, which Python cannot spell. They check no bounds.

from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from libc.stdint cimport uint32_t

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>

    static inline void widen_bf16_row(const unsigned char *narrow, uint32_t *wide, size_t count) {
        for (size_t at = 0; at < count; at++) {
            uint16_t bits;
            memcpy(&bits, narrow + 2 * at, 2);
            wide[at] = (uint32_t)bits << 16;
        }
    }

    static inline void prefetch_lines(const void *start, int lines) {
        for (int line = 0; line < lines; line++) __builtin_prefetch((const char *)start + 64 * line);
    }
    """
    void widen_bf16_row(const unsigned char* narrow, uint32_t* wide, size_t count)
    void prefetch_lines(const void* start, int lines)

cdef inline void prefetch_item(list items, Py_ssize_t at, int lines) noexcept:
    """Asks for the first cache lines of an item, without waiting for them as a reference would."""
    if 0 <= at < PyList_GET_SIZE(items):
        prefetch_lines(PyList_GET_ITEM(items, at), lines)
