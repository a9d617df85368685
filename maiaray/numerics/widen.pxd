from libc.stdint cimport uint32_t

cdef extern from *:
    """
    #include <stdint.h>
    #include <string.h>

    /* It checks no bounds, so that the compiler can vectorise it. */
    static inline void widen_bf16_row(const unsigned char *narrow, uint32_t *wide, size_t count) {
        for (size_t at = 0; at < count; at++) {
            uint16_t bits;
            memcpy(&bits, narrow + 2 * at, 2);
            wide[at] = (uint32_t)bits << 16;
        }
    }
    """
    void widen_bf16_row(const unsigned char* narrow, uint32_t* wide, size_t count)

cdef object _shift(const unsigned char[::1] narrow, uint32_t[::1] wide)
