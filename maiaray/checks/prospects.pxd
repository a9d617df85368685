cimport cython
from maiaray.chip.control cimport ControlProcessor
from maiaray.chip.registers cimport Registers
from maiaray.chip.rows cimport Row
from maiaray.sim.clock cimport i64

cdef i64 _SEND, _RECEIVE, _LOAD, _MOST_INSTRUCTIONS

@cython.final
cdef class Prospects:
    cdef readonly dict signals, messages
    cdef readonly bint complete
    cdef i64 _own_semaphores
    cdef set _semaphores, _awaited

    @cython.locals(registers=Registers, certain=bint)
    cdef bint _walk(self, ControlProcessor processor) except -1
