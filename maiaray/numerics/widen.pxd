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

    static inline float float_of(uint32_t bits) {
        float value;
        memcpy(&value, &bits, 4);
        return value;
    }

    /* Two neighbours share a word, so widening needs no shuffle. Sums are in a fixed order. */
    static inline float dot_bf16(const unsigned char *row, const float *split, size_t pairs) {
        float sums[16] = {0}, total = 0;
        size_t at = 0;
        uint32_t word;
        for (; at + 16 <= pairs; at += 16) {
    #ifdef __GNUC__
            __builtin_prefetch((const void *)((size_t)row + 4 * at + 4096));
    #endif
            for (size_t lane = 0; lane < 16; lane++) {
                memcpy(&word, row + 4 * (at + lane), 4);
                sums[lane] += float_of(word << 16) * split[at + lane]
                    + float_of(word & 0xFFFF0000u) * split[pairs + at + lane];
            }
        }
        for (; at < pairs; at++) {
            memcpy(&word, row + 4 * at, 4);
            total += float_of(word << 16) * split[at] + float_of(word & 0xFFFF0000u) * split[pairs + at];
        }
        for (size_t lane = 0; lane < 4; lane++)
            total += (sums[lane] + sums[lane + 4]) + (sums[lane + 8] + sums[lane + 12]);
        return total;
    }
    """
    float dot_bf16(const unsigned char* row, const float* split, size_t pairs)
    void widen_bf16_row(const unsigned char* narrow, uint32_t* wide, size_t count)

cdef object _shift(const unsigned char[::1] narrow, uint32_t[::1] wide)
