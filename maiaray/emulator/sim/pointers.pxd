# Hints to the cache, to the kernel and to AddressSanitizer, which Python cannot spell.

from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE

cdef extern from *:
    """
    static inline void prefetch(const void *start, Py_ssize_t size_bytes) {
    #ifdef __GNUC__
        if (!start) return;
        for (Py_ssize_t at = 0; at < size_bytes; at += 64)
            __builtin_prefetch((const char *)start + at);
        if (size_bytes % 64) __builtin_prefetch((const char *)start + size_bytes - 1);
        __asm__ volatile("");  /* Or GCC finds that this does nothing, and drops it. */
    #endif
    }
    #ifdef __linux__
    #include <sys/mman.h>
    #define use_huge_page(start, size_bytes) ((void)madvise(start, size_bytes, 25))  /* COLLAPSE */
    #else
    #define use_huge_page(start, size_bytes) ((void)0)
    #endif
    #ifdef MAIARAY_ASAN
    #include <sanitizer/asan_interface.h>
    #define GUARD_BYTES 1024  /* Past NumPy's own cache of small blocks, which would stay poisoned. */
    #define poison __asan_poison_memory_region
    #define unpoison __asan_unpoison_memory_region
    #else
    #define GUARD_BYTES 0
    #define poison(start, size_bytes) ((void)0)
    #define unpoison poison
    #endif
    """
    enum: GUARD_BYTES
    void poison(const void* start, size_t size_bytes)
    void unpoison(const void* start, size_t size_bytes)
    void prefetch(const void* start, Py_ssize_t size_bytes)
    void use_huge_page(void* start, size_t size_bytes)

ctypedef void* Address

cdef extern from "Python.h":
    Address list_items "PySequence_Fast_ITEMS"(object items)

cdef inline void prefetch_item(list items, Py_ssize_t at, Py_ssize_t size_bytes) noexcept:
    if 0 <= at < PyList_GET_SIZE(items):
        prefetch(PyList_GET_ITEM(items, at), size_bytes)
