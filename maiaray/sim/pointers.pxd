# Hints to the cache, which Python cannot spell.

from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE

cdef extern from *:
    """
    static inline void prefetch(const void *start, Py_ssize_t size_bytes) {
        const char *line = (const char *)((size_t)start & ~(size_t)63);
        do __builtin_prefetch(line); while ((line += 64) < (const char *)start + size_bytes);
    }
    """
    void prefetch(const void* start, Py_ssize_t size_bytes)

ctypedef void* Address

cdef extern from "Python.h":
    Address list_items "PySequence_Fast_ITEMS"(object items)

cdef inline void prefetch_item(list items, Py_ssize_t at, Py_ssize_t size_bytes) noexcept:
    if 0 <= at < PyList_GET_SIZE(items):
        prefetch(PyList_GET_ITEM(items, at), size_bytes)
