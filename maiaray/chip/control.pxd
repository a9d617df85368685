cimport cython
from maiaray.chip.registers cimport Registers
from maiaray.chip.rows cimport Row, Slot
from maiaray.sim.bandwidth cimport Route
from maiaray.sim.clock cimport duration_ps, i64

cdef i64 _LOOP, _END, _SET

@cython.final
cdef class ControlProcessor:
    cdef readonly i64 place, first_queue, position, time_ps, decoded, issued, stalled_on, resumed_by
    cdef readonly i64 clock_hz, issue_ps
    cdef i64[2] signal_ps
    cdef readonly bint halted
    cdef readonly list[Row] stream
    cdef readonly Registers registers

    cpdef object restart(self, i64 time_ps)
    cdef object copy_from(self, ControlProcessor other)
    cdef Row upcoming(self)

@cython.final
cdef class EngineQueue:
    cdef readonly i64 index, lane, length, free_ps, next_waiter, route_source, route_target
    cdef readonly i64 last_retired
    cdef readonly ControlProcessor processor
    cdef readonly Slot oldest, unstarted, newest, uncopied
    cdef readonly bint busy, parked
    cdef Route route

    cpdef object restart(self)
    cdef object append(self, Slot slot)
    cdef object remove_oldest(self, Slot slot)
