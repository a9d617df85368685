from libc.stdint cimport uint32_t

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>

    /* It checks no bounds, so that the compiler can vectorise it. */
    static inline void widen_bf16_run(const unsigned char *narrow, uint32_t *wide, size_t count) {
        for (size_t at = 0; at < count; at++) {
            uint16_t bits;
            memcpy(&bits, narrow + 2 * at, 2);
            wide[at] = (uint32_t)bits << 16;
        }
    }

    /* Weights have left the cache by now, and a core's own prefetching stops at each page. */
    static inline void widen_bf16_row(const unsigned char *narrow, uint32_t *wide, size_t count) {
        for (; count >= 128; narrow += 256, wide += 128, count -= 128) {
    #ifdef __GNUC__
            for (size_t line = 0; line < 256; line += 64)
                __builtin_prefetch((const void *)((size_t)narrow + 4096 + line));
    #endif
            widen_bf16_run(narrow, wide, 128);
        }
        widen_bf16_run(narrow, wide, count);
    }
    """
    void widen_bf16_row(const unsigned char* narrow, uint32_t* wide, size_t count)

cdef object _shift(const unsigned char[::1] narrow, uint32_t[::1] wide)
