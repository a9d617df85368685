cimport cython
from maiaray.sim.bandwidth cimport Resource
from maiaray.sim.clock cimport i64

@cython.final
cdef class Bundle:
    cdef readonly list[Resource] links
    cdef i64 header_bytes, flight_ps

    cdef Resource freest(self)
    cdef i64 carry_data(self, i64 ready_ps, i64 payload_bytes) except -1
    cdef i64 carry_control(self, i64 now_ps, i64 ready_ps) except -1
