cimport cython
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.trace.digest cimport Digest

@cython.final
cdef class WordBuffer:
    cdef readonly i64 size
    cdef i64[::1] _words

    cpdef object put(self, i64 word)

@cython.final
cdef class Recorder:
    cdef readonly bint keeps_instructions, keeps_messages, keeps_packets
    cdef readonly Digest digest
    cdef readonly WordBuffer instructions, operands, messages, flows, packets
