# Hints to the cache. They need pointers, which Python cannot spell.

from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE

cdef extern from *:
    """
    static inline void prefetch_lines(const void *start, int lines) {
        for (int line = 0; line < lines; line++) __builtin_prefetch((const char *)start + 64 * line);
    }
    """
    void prefetch_lines(const void* start, int lines)

cdef inline void prefetch_item(list items, Py_ssize_t at, int lines) noexcept:
    """Asks for the first cache lines of an item, without waiting for them as a reference would."""
    if 0 <= at < PyList_GET_SIZE(items):
        prefetch_lines(PyList_GET_ITEM(items, at), lines)
